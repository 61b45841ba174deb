"""The wrapped optimizers as one, working on a replica's weights."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from averager.errors import MismatchError
from averager.replica.documents import plain_copy, plain_part
from averager.replica.inner.layouts import lay_out, layouts_of
from averager.replica.inner.naming import Naming, parameter_key, parameter_name
from averager.replica.inner.randomness import seeded
from averager.replica.inner.state import LOCAL_SETTINGS
from averager.replica.inner.wrapped import WrappedOptimizers, unsupported_step
from averager.replica.weights import Weights


class InnerOptimizer:
    def __init__(self, wrapped: WrappedOptimizers, weights: Weights) -> None:
        self._wrapped, self._weights = wrapped, weights
        self.schedule = wrapped.schedule
        names = {id(parameter): name for name, parameter in weights.parameters.items()}
        self._members = [sorted(names[id(p)] for p in g["params"] if id(p) in names) for g in wrapped.groups]
        self.group_digests = [hashlib.sha256(repr(members).encode()).hexdigest()[:8] for members in self._members]
        self._sparse = {
            names.get(id(parameter))
            for layer in wrapped.layers
            if isinstance(layer.optimizer, torch.optim.SparseAdam)
            for group in layer.optimizer.param_groups
            for parameter in group["params"]
        }
        self._widen_state()

    def describe(self) -> str:
        """What must be equal on all trainers, in words."""
        return f"{self._wrapped.name} with groups of {list(map(len, self._members))} parameters"

    def step(self, gradients: Mapping[str, torch.Tensor], *, seed: int | None = None) -> None:
        """With a `seed`, any random numbers that the step draws are the same on every replica."""
        # Elsewhere than in SparseAdam, a sparse gradient would make momentum sparse too.
        gradients = {name: _sparse(g) if name in self._sparse else g.to_dense() for name, g in gradients.items()}
        device = next(iter(self._weights.parameters.values())).device
        randomness = nullcontext() if seed is None or self._wrapped.is_all_torch else seeded(seed, device)
        with self._weights.at_full_precision(gradients), torch.autocast(device.type, enabled=False), randomness:
            for optimizer in self._wrapped.optimizers:
                try:
                    optimizer.step()
                except Exception as error:
                    if "closure" in str(error).lower():  # SAM and its like declare it as optional
                        raise unsupported_step(optimizer) from error
                    raise

    def enter_train_mode(self) -> None:
        """A replica is always in train mode, so that it does not depend on who has evaluated when."""
        if self._wrapped.with_modes:
            with self._weights.at_full_precision({}):
                for optimizer in self._wrapped.with_modes:
                    optimizer.train()

    def show_eval_weights(self) -> None:
        """Gives the model the weights that the optimizers' `eval()` makes, until `Weights.attach`."""
        self._weights.detach()
        scratch = Weights(self._weights.parameters)
        scratch.assign(self._weights.values)
        with scratch.at_full_precision({}):
            for optimizer in self._wrapped.with_modes:
                optimizer.eval()
        shown = {name: value.clone() for name, value in scratch.values.items()}
        with scratch.at_full_precision({}):
            for optimizer in self._wrapped.with_modes:
                optimizer.train()
        scratch.assign(shown)

    def hyperparameters(self) -> list[dict[str, Any]]:
        groups = self._wrapped.groups
        return [plain_part({k: _untensored(v) for k, v in g.items() if k not in LOCAL_SETTINGS}) for g in groups]

    def set_hyperparameters(self, groups: Sequence[Mapping[str, Any]]) -> None:
        for own, given in zip(self._wrapped.groups, groups, strict=True):
            own.update({key: _like(own.get(key), value) for key, value in given.items() if key not in LOCAL_SETTINGS})

    def require_same_groups(self, digests: Sequence[str], whose: str) -> None:
        """The first release states none."""
        for index, (own, theirs) in enumerate(zip(self.group_digests, digests, strict=False)):
            if own != theirs:
                raise MismatchError(
                    f"Parameter group {index} holds other parameters here, such as {self._members[index][:3]}, than "
                    f"in {whose}. Build the same groups in the same order."
                )

    def state(self) -> dict[str, Any]:
        """By parameter name. Its tensors are the optimizers' own."""
        entries = {id(key): entry for optimizer in self._wrapped.optimizers for key, entry in optimizer.state.items()}
        return {name: entries[id(p)] for name, p in self._weights.parameters.items() if id(p) in entries}

    def read_layers(self) -> list[dict[str, Any]]:
        """Each optimizer's state, nested ones included, and not copied. Raises if any part could not be saved."""
        naming, seen, layers = self._naming({}), set(), []
        for layer in self._wrapped.layers:
            layers.append(layer.read(naming, with_state=id(layer.optimizer.state) not in seen))
            seen.add(id(layer.optimizer.state))
        return layers

    def snapshot(self) -> dict[str, Any]:
        layers = plain_copy(self.read_layers())
        # The first release knows only the outermost state of each parameter, and looks for it under "state".
        states = [layer["state"] or {} for layer in layers[: len(self._wrapped.optimizers)]]
        by_name = {
            name: state.pop(key)
            for state in states
            for key in list(state)
            if (name := parameter_name(key)) and isinstance(state[key], dict)
        }
        return {
            "type": self._wrapped.name,
            "state": by_name,
            "layouts": {
                name: layouts_of(entry, self._weights.parameters[name]) for name, entry in self.state().items()
            },
            "groups": self.hyperparameters(),
            "group_digests": self.group_digests.copy(),
            "layers": layers,
            "scheduled": self.schedule.position,
            "scheduler": self.schedule.snapshot(),
        }

    def check(self, snapshot: Mapping[str, Any]) -> None:
        if snapshot["type"] != (kind := self._wrapped.name):
            raise MismatchError(f"The state is for the inner optimizer {snapshot['type']}, and this one is {kind}.")
        saved, own = len(snapshot["groups"]), len(self._members)
        if saved != own:
            raise MismatchError(f"The state has {saved} parameter groups, and the inner optimizer {own}.")
        self.require_same_groups(snapshot.get("group_digests", ()), "the state")
        layers = self._layers_of(snapshot)
        if len(layers) != len(self._wrapped.layers):
            raise MismatchError(f"The state is for a {kind} that wraps other optimizers than this one does.")
        parts = [*snapshot["state"].values(), *snapshot["groups"], *snapshot.get("layouts", {}).values()]
        for layer, saved_layer in zip(self._wrapped.layers, layers, strict=True):
            parts += [group for group, _ in zip(saved_layer["groups"], layer.optimizer.param_groups, strict=True)]
            parts += saved_layer["state"] or {}, saved_layer["entries"], *saved_layer["attributes"].values()
        if not all(isinstance(part, dict) for part in parts):
            raise ValueError("the optimizer's state is not made of dictionaries")
        match snapshot["scheduled"], snapshot["scheduler"]:
            case int(), None | {"type": str(), "state": dict()}:
                return
        raise ValueError("the scheduler's state is malformed")

    def restore(self, snapshot: Mapping[str, Any], saved_dtypes: Mapping[str, torch.dtype]) -> None:
        """`saved_dtypes` are those of the snapshot's weights."""
        naming, layers = (
            self._naming(saved_dtypes),
            list(zip(self._wrapped.layers, self._layers_of(snapshot), strict=True)),
        )
        self.schedule.restore(snapshot["scheduler"], snapshot["scheduled"])  # first, since it may set learning rates
        with self._keeping_containers(), self._weights.at_full_precision({}):
            for layer, saved in layers:
                layer.write_entries(saved["entries"], naming)
        self.set_hyperparameters(snapshot["groups"])
        for layer, saved in layers:
            layer.write(saved, naming)
        for name, entry in self.state().items():
            lay_out(entry, snapshot.get("layouts", {}).get(name, {}))

    def _layers_of(self, snapshot: Mapping[str, Any]) -> list[dict[str, Any]]:
        """As `read_layers` gave them. The first release saved none."""
        layers = [dict(layer) for layer in snapshot.get("layers", ())] or [
            {"state": None, "groups": [{}] * len(layer.optimizer.param_groups), "attributes": {}, "entries": {}}
            for layer in self._wrapped.layers
        ]
        saved = [(name, p) for name, p in self._weights.parameters.items() if name in snapshot["state"]]
        for optimizer, layer in zip(self._wrapped.optimizers, layers, strict=False):
            own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            entries = {parameter_key(name): snapshot["state"][name] for name, p in saved if id(p) in own}
            layer["state"] = entries | (layer["state"] or {})
        return layers

    @contextmanager
    def _keeping_containers(self) -> Iterator[None]:
        """Optimizers may share these with each other, and the script may hold on to them."""
        kept = [
            (layer.optimizer, layer.optimizer.state, layer.optimizer.param_groups) for layer in self._wrapped.layers
        ]
        yield
        for optimizer, state, groups in kept:
            vars(optimizer).update(
                {k: v for k, v in [("state", state), ("param_groups", groups)] if k in vars(optimizer)}
            )

    def _widen_state(self) -> None:
        """Some optimizers build their state at once, in the parameters' narrow dtype."""
        narrow = {id(p) for p in self._weights.parameters.values() if p.element_size() < 4}
        for layer in self._wrapped.layers:
            for key, entry in layer.optimizer.state.items():
                if id(key) in narrow and isinstance(entry, dict):
                    entry.update({k: v.float() for k, v in entry.items() if getattr(v, "dtype", None) == key.dtype})

    def _naming(self, saved_dtypes: Mapping[str, torch.dtype]) -> Naming:
        return Naming(self._weights, self._wrapped.parameter_ids, saved_dtypes)


def _sparse(gradient: torch.Tensor) -> torch.Tensor:
    return gradient if gradient.is_sparse else gradient.to_sparse(1)


def _untensored(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return type(value)(map(_untensored, value)) if type(value) in (list, tuple) else value


def _like(own: Any, value: Any) -> Any:
    """A value that has come as JSON, in the form that this optimizer keeps it in."""
    if isinstance(own, torch.Tensor):
        return own.copy_(torch.tensor(value, dtype=own.dtype))
    if isinstance(own, list | tuple) and isinstance(value, list | tuple) and len(own) == len(value):
        return (tuple if isinstance(own, tuple) else list)(map(_like, own, value))
    return value
