"""Everything that one optimizer remembers, wherever it keeps it.

- `state`, under parameters and under any other key.
- `param_groups`, less the settings that only select an implementation.
- Attributes that hold tensors, or that have changed since the optimizer was wrapped. The rest are the script's set-up.
- Further entries of `state_dict()`.

Torch's `load_state_dict` is avoided where possible. It casts every tensor to its parameter's dtype, and replaces
`state` and `param_groups`, which a wrapping optimizer shares with the one that it wraps.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from averager.errors import ConfigError
from averager.replica.documents import NotPlain, plain_copy, plain_part
from averager.replica.inner.naming import Naming
from averager.replica.inner.trees import leaves, objects_in, optimizers_in, tensors_in

# Not synchronised: these only select an implementation, or name parameters.
LOCAL_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_STANDARD_ENTRIES = {"state", "param_groups"}
_TORCH_ATTRIBUTES = {"defaults", "_opt_called", "_step_count", "_warned_capturable_if_run_uncaptured"}


class OptimizerState:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._initial_attributes = plain_part({k: v for k, v in self._attributes().items() if not tensors_in(v)})
        self._initial_objects = [(kept, _fingerprint(kept)) for kept in self._objects()]

    def read(self, naming: Naming, *, with_state: bool) -> dict[str, Any]:
        """A tree of the optimizer's own tensors. Raises if any part could not be saved."""
        optimizer, entries = self.optimizer, self._further_entries()
        groups = [{k: v for k, v in group.items() if k not in LOCAL_SETTINGS} for group in optimizer.param_groups]
        try:
            if not entries:  # else the optimizer saves its objects itself
                self._require_objects_unchanged()
            return {
                "state": naming.named(dict(optimizer.state)) if with_state else None,
                "groups": [naming.plain_part(group) for group in groups],
                "attributes": self._changed_attributes(naming),
                "entries": naming.named(entries),
            }
        except NotPlain as error:
            name = type(optimizer).__name__
            raise ConfigError(f"The state of {name} holds {error}, which cannot be saved or sent.") from None

    def write(self, saved: Mapping[str, Any], naming: Naming) -> None:
        if saved["state"] is not None:
            self._write_state(saved["state"], naming)
        for group, values in zip(self.optimizer.param_groups, saved["groups"], strict=True):
            group.update({key: naming.placed(value, like=group.get(key)) for key, value in values.items()})
        attributes, changed = vars(self.optimizer), self._changed_attributes(naming)
        initial = {key: plain_copy(value) for key, value in self._initial_attributes.items() if key in changed}
        for key, value in (initial | saved["attributes"]).items():
            attributes[key] = naming.placed(value, like=attributes.get(key))

    def write_entries(self, entries: Mapping[str, Any], naming: Naming) -> None:
        """Only the optimizer knows where these go. Its loading may replace `state` and `param_groups`."""
        if entries:
            self.optimizer.load_state_dict(self.optimizer.state_dict() | naming.placed(entries))

    def _write_state(self, saved: Mapping[Any, Any], naming: Naming) -> None:
        state, placed = self.optimizer.state, naming.placed(saved)
        groups = [group for group in self.optimizer.param_groups if group.get("fused") or group.get("capturable")]
        counted_on_device = {id(parameter) for group in groups for parameter in group["params"]}
        for key, entry in placed.items():
            if id(key) not in counted_on_device and isinstance(entry, dict) and torch.is_tensor(entry.get("step")):
                entry["step"] = entry["step"].cpu()  # as torch does
        for key in [key for key in state if not naming.is_frozen(key)]:
            del state[key]
        state.update(placed)

    def _attributes(self) -> dict[str, Any]:
        """Without torch's own, and without other names for `state` and `param_groups`."""
        optimizers = self.optimizer, *optimizers_in(vars(self.optimizer))
        containers = {id(container) for o in optimizers for container in (o.state, o.param_groups)}
        return {
            key: value
            for key, value in vars(self.optimizer).items()
            if key not in _TORCH_ATTRIBUTES and not key.startswith("_optimizer_") and id(value) not in containers
        }

    def _changed_attributes(self, naming: Naming) -> dict[str, Any]:
        initial, named = self._initial_attributes, naming.plain_part(self._attributes())
        return {k: v for k, v in named.items() if k not in initial or tensors_in(v) or v != initial[k]}

    def _further_entries(self) -> dict[str, Any]:
        """Without those that only repeat, in another form, what is read directly."""
        optimizers = self.optimizer, *optimizers_in(vars(self.optimizer))
        read_directly = set(map(id, tensors_in([vars(optimizer) for optimizer in optimizers])))

        def is_new(key: str, value: Any) -> bool:
            if key in _STANDARD_ENTRIES or (isinstance(value, dict) and value.keys() >= _STANDARD_ENTRIES):
                return False
            tensors = set(map(id, tensors_in(value)))
            return not tensors <= read_directly if tensors else bool(list(leaves(value)))

        return {key: value for key, value in self.optimizer.state_dict().items() if is_new(key, value)}

    def _objects(self) -> list[Any]:
        """An attribute counts only if it holds tensors, which a logger, for one, does not."""
        helpers = [helper for helper in objects_in(self._attributes()) if tensors_in(vars(helper))]
        return objects_in(self.optimizer.param_groups) + helpers

    def _require_objects_unchanged(self) -> None:
        """An object that is as the script made it is a setting, which every trainer has. Any other is state."""
        initial = {id(kept): fingerprint for kept, fingerprint in self._initial_objects}
        for kept in self._objects():
            if initial.get(id(kept)) != _fingerprint(kept):
                raise NotPlain(f"a value of type {type(kept).__name__}")


def _fingerprint(kept: Any) -> list[Any]:
    """Changes when a number or a tensor in the object does."""
    fields = [leaf for leaf in leaves(vars(kept)) if not isinstance(leaf, torch.nn.Parameter)]
    numbers = [field for field in fields if isinstance(field, int | float)]
    return numbers + [(id(tensor), tensor._version) for tensor in tensors_in(fields)]
