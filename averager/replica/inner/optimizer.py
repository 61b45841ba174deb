"""The wrapped optimizers as one, working on a replica's weights."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from averager.errors import ConfigError, MismatchError
from averager.replica.documents import plain_copy
from averager.replica.inner.layouts import check_layouts, lay_out, layouts_of
from averager.replica.inner.naming import Naming, parameter_key, parameter_name
from averager.replica.inner.wrapped import WrappedOptimizers
from averager.replica.parts import parts_of
from averager.replica.weights import Weights, laid_out_like


class InnerOptimizer:
    def __init__(self, wrapped: WrappedOptimizers, weights: Weights) -> None:
        self.wrapped, self._weights = wrapped, weights
        self.schedule = wrapped.schedule
        names = {id(parameter): name for name, parameter in weights.parameters.items()}
        self._members = [sorted(names[id(p)] for p in g["params"] if id(p) in names) for g in wrapped.groups]
        self.group_digests = [hashlib.sha256(repr(members).encode()).hexdigest()[:8] for members in self._members]
        self._sparse = {
            names.get(id(parameter))
            for part in wrapped.states
            if isinstance(part.optimizer, torch.optim.SparseAdam)
            for group in part.optimizer.param_groups
            for parameter in group["params"]
        }
        if weights.has_masters:
            self._bring_state_to_masters()

    def describe(self) -> str:
        """What must be equal on all trainers, in words."""
        return f"{self.wrapped.name} with groups of {list(map(len, self._members))} parameters"

    def recipe(self) -> list[dict[str, Any]] | None:
        """What it takes to build each optimizer anew, unless that is code. A fused one rounds in its own way."""
        if self.wrapped.runs_foreign_code:
            return None
        members = iter(self._members)
        return [
            {"class": type(o).__name__, "groups": [next(members) for _ in o.param_groups]}
            | {"fused": bool(o.defaults.get("fused"))}
            for o in self.wrapped.optimizers
        ]

    def step(self, gradients: Mapping[str, torch.Tensor]) -> None:
        """Where it makes no difference it steps a part at a time, so no temporary is as large as the model."""
        parts = list(parts_of(gradients)) if self.wrapped.can_step_in_parts else []
        with self._weights.optimizing() as seen, torch.autocast(self._weights.device.type, enabled=False):
            for names in parts or [list(gradients)]:
                for name in names:
                    # Elsewhere than in SparseAdam, a sparse gradient would make momentum sparse too.
                    gradient = _sparse(gradients[name]) if name in self._sparse else gradients[name].to_dense()
                    seen[name].grad = laid_out_like(seen[name], gradient.to(seen[name].dtype))
                self.wrapped.step()
                for name in names:
                    seen[name].grad = None

    def enter_train_mode(self) -> None:
        """A replica is always in train mode, so that it does not depend on who has evaluated when."""
        if self.wrapped.with_modes:
            with self._weights.optimizing():
                self.wrapped.switch_mode("train")

    def show_eval_weights(self) -> None:
        """Gives the model the weights that the optimizers' `eval()` makes, until `Weights.attach`."""
        (weights := self._weights).detach()
        scratch = Weights(weights.parameters, weights.placement, has_masters=weights.has_masters)
        scratch.assign(weights.values)
        with scratch.optimizing():
            self.wrapped.switch_mode("eval")
        shown = {name: value.clone() for name, value in scratch.values.items()}
        with scratch.optimizing():
            self.wrapped.switch_mode("train")
        scratch.assign(shown)

    def require_same_groups(self, digests: Sequence[str], whose: str) -> None:
        """The first release states none."""
        for index, (own, theirs) in enumerate(zip(self.group_digests, digests, strict=False)):
            if own != theirs:
                raise MismatchError(
                    f"Parameter group {index} holds other parameters here, such as {self._members[index][:3]}, than "
                    f"in {whose}. Build the same groups in the same order."
                )

    def state(self) -> dict[str, Any]:
        return self.wrapped.state_by_name(self._weights.parameters)

    def read_states(self) -> list[dict[str, Any]]:
        """Each optimizer's state, nested ones included, and not copied. Raises if any part could not be saved."""
        naming, seen, parts = self._naming({}), set(), []
        for part in self.wrapped.states:
            parts.append(part.read(naming, with_state=id(part.optimizer.state) not in seen))
            seen.add(id(part.optimizer.state))
        return parts

    def further_state(self) -> list[Any]:
        """Copies of all but the hyper-parameters and what `state` returns. Usually there is nothing."""
        with suppress(ConfigError):
            snapshot = self.snapshot()
            further = [[part["state"], part["attributes"], part["entries"]] for part in snapshot["optimizers"]]
            return further if any(map(any, further)) else []
        return []

    def snapshot(self, *, copy: bool = True) -> dict[str, Any]:
        parts, values = plain_copy(self.read_states()) if copy else self.read_states(), self._weights.values
        self._widen_copies(parts)
        # The first release knows only the outermost state of each parameter, and looks for it under "state".
        states = [part["state"] or {} for part in parts[: len(self.wrapped.optimizers)]]
        by_name = {
            name: state.pop(key)
            for state in states
            for key in list(state)
            if (name := parameter_name(key)) and isinstance(state[key], dict)
        }
        return {
            "type": self.wrapped.name,
            "state": by_name,
            "layouts": {name: layouts_of(entry, values[name]) for name, entry in self.state().items()},
            "groups": self.wrapped.hyperparameters(),
            "group_digests": self.group_digests.copy(),
            "optimizers": parts,
            "scheduled": self.schedule.position,
            "scheduler": self.schedule.snapshot(),
        }

    def check(self, snapshot: Mapping[str, Any]) -> None:
        if snapshot["type"] != (kind := self.wrapped.name):
            raise MismatchError(f"The state is for the inner optimizer {snapshot['type']}, and this one is {kind}.")
        saved, own = len(snapshot["groups"]), len(self._members)
        if saved != own:
            raise MismatchError(f"The state has {saved} parameter groups, and the inner optimizer {own}.")
        self.require_same_groups(snapshot.get("group_digests", ()), "the state")
        if len(parts := self._states_in(snapshot)) != len(self.wrapped.states):
            raise MismatchError(f"The state is for a {kind} that wraps other optimizers than this one does.")
        if not all(isinstance(entry, dict) for entry in (*snapshot["state"].values(), *snapshot["groups"])):
            raise ValueError("the optimizer's state is not made of dictionaries")
        for state, part in zip(self.wrapped.states, parts, strict=True):
            state.check(part, self._naming({}))
        for layouts in snapshot.get("layouts", {}).values():
            check_layouts(layouts)
        for schedule in _schedules_in(snapshot):
            self.schedule.check(*schedule)

    def restore(self, snapshot: Mapping[str, Any], saved_dtypes: Mapping[str, torch.dtype]) -> None:
        """`saved_dtypes` are those of the snapshot's weights."""
        naming, parts = (
            self._naming(saved_dtypes),
            list(zip(self.wrapped.states, self._states_in(snapshot), strict=True)),
        )
        for schedule in _schedules_in(snapshot):  # first, since it may set learning rates
            self.schedule.restore(*schedule)
        if any(saved["entries"] for _, saved in parts):
            with self._keeping_containers(), self._weights.optimizing():
                for part, saved in parts:
                    part.write_entries(saved["entries"], naming)
        for part, saved in parts:
            part.write(saved, naming)
        self.wrapped.set_hyperparameters(snapshot["groups"])
        for name, entry in self.state().items():
            lay_out(entry, snapshot.get("layouts", {}).get(name, {}))

    def _states_in(self, snapshot: Mapping[str, Any]) -> list[dict[str, Any]]:
        """As `read_states` gave them. The first release saved none. A state of None leaves the own one as it is."""
        parts = [dict(part) for part in snapshot.get("optimizers", ())] or [
            {"state": None, "groups": [{}] * len(part.optimizer.param_groups), "attributes": {}, "entries": {}}
            for part in self.wrapped.states
        ]
        saved = [(name, p) for name, p in self._weights.parameters.items() if name in snapshot["state"]]
        for optimizer, part in zip(self.wrapped.optimizers, parts, strict=False):
            own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            entries = {parameter_key(name): snapshot["state"][name] for name, p in saved if id(p) in own}
            part["state"] = None if snapshot.get("without_state") else entries | (part["state"] or {})
        return parts

    @contextmanager
    def _keeping_containers(self) -> Iterator[None]:
        """Optimizers may share these with each other, and the script may hold on to them."""
        kept = [(part.optimizer, part.optimizer.state, part.optimizer.param_groups) for part in self.wrapped.states]
        yield
        for optimizer, state, groups in kept:
            vars(optimizer).update(
                {k: v for k, v in [("state", state), ("param_groups", groups)] if k in vars(optimizer)}
            )

    def _bring_state_to_masters(self) -> None:
        """Some optimizers build their state at once, in the parameters' dtype and on their device."""
        narrow = {id(p) for p in self._weights.parameters.values() if p.element_size() < 4}
        for part in self.wrapped.states:
            if self._weights.placement.is_offloaded:
                part.move_to_host()
            for key, entry in part.optimizer.state.items():
                if id(key) in narrow and isinstance(entry, dict):
                    entry.update(_widened(entry, key.dtype))

    def _widen_copies(self, parts: list[dict[str, Any]]) -> None:
        """A snapshot's weights are never narrow, and its state goes with them."""
        narrow = {parameter_key(name): v.dtype for name, v in self._weights.values.items() if v.element_size() < 4}
        for state in (part["state"] or {} for part in parts):
            state |= {k: _widened(v, narrow[k]) for k, v in state.items() if k in narrow and isinstance(v, dict)}

    def _naming(self, saved_dtypes: Mapping[str, torch.dtype]) -> Naming:
        return Naming(self._weights, self.wrapped.parameter_ids, saved_dtypes)


def _schedules_in(snapshot: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """A keeper has only a position of its own, and passes on the last state that a trainer gave it."""
    parts = [snapshot["earlier"], snapshot] if "earlier" in snapshot else [snapshot]
    return [(part["scheduler"], part["scheduled"]) for part in parts]


def _widened(entry: dict[Any, Any], narrow: torch.dtype) -> dict[Any, Any]:
    return {key: value.float() if getattr(value, "dtype", None) == narrow else value for key, value in entry.items()}


def _sparse(gradient: torch.Tensor) -> torch.Tensor:
    return gradient if gradient.is_sparse else gradient.to_sparse(1)
