"""Everything that one optimizer remembers, wherever it keeps it.

- `state`, under parameters and under any other key.
- `param_groups`, less the settings that only select an implementation.
- Its attributes and `defaults`, and the attributes of the helper objects that it had when it was wrapped.
- Further entries of `state_dict()`.

Torch's `load_state_dict` is avoided where possible. It casts every tensor to its parameter's dtype, and replaces
`state` and `param_groups`, which a wrapping optimizer shares with the one that it wraps.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from averager.errors import ConfigError
from averager.replica.documents import NotPlain
from averager.replica.inner.attributes import Attributes
from averager.replica.inner.naming import Naming
from averager.replica.trees import leaves, objects_in, tensors_in

# Not synchronised: these only select an implementation, or name parameters.
LOCAL_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_STANDARD_ENTRIES = {"state", "param_groups"}
_TORCH_ATTRIBUTES = {"defaults", "_opt_called", "_step_count", "_warned_capturable_if_run_uncaptured"}


class OptimizerState:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._own = Attributes(vars(optimizer), self._is_own_attribute)
        self._helpers = self._find_helpers()
        defaults = Attributes(vars(optimizer).get("defaults", {}), _may_be_a_count)
        self._attributes = {"own": self._own, "defaults": defaults}
        self._attributes |= {place: Attributes(vars(helper)) for place, helper in self._helpers.items()}

    def read(self, naming: Naming, *, with_state: bool) -> dict[str, Any]:
        """A tree of the optimizer's own tensors. Raises if any part could not be saved."""
        optimizer, entries = self.optimizer, self._further_entries()
        groups = [{k: v for k, v in group.items() if k not in LOCAL_SETTINGS} for group in optimizer.param_groups]
        try:
            for place, helper in self._find_helpers().items():
                if helper is not self._helpers.get(place) and not (entries or callable(helper)):
                    raise NotPlain(f"a value of type {type(helper).__name__}")  # no other trainer has it to fill in
            if not entries:
                for attributes in self._attributes.values():
                    attributes.require_nothing_lost(naming)
            saved = {place: attributes.read(naming) for place, attributes in self._attributes.items()}
            return {
                "state": naming.named(dict(optimizer.state)) if with_state else None,
                "groups": [naming.plain_part(group) for group in groups],
                "attributes": {place: values for place, values in saved.items() if values},
                "entries": naming.named(entries),
            }
        except NotPlain as error:
            name = type(optimizer).__name__
            raise ConfigError(f"The state of {name} holds {error}, which cannot be saved or sent.") from None

    def check(self, saved: Mapping[str, Any], naming: Naming) -> None:
        groups = [values for values, _ in zip(saved["groups"], self.optimizer.param_groups, strict=True)]
        for part in saved["state"] or {}, saved["entries"], *groups, *saved["attributes"].values():
            if not isinstance(part, dict):
                raise ValueError("the optimizer's state is not made of dictionaries")
            naming.check(part)

    def write(self, saved: Mapping[str, Any], naming: Naming) -> None:
        if saved["state"] is not None:
            self._write_state(saved["state"], naming)
        for group, values in zip(self.optimizer.param_groups, saved["groups"], strict=True):
            for key, value in values.items():
                # A rate may be a number on one trainer and a tensor on another. It also comes as a hyper-parameter.
                if key not in LOCAL_SETTINGS and torch.is_tensor(value) == torch.is_tensor(group.get(key, value)):
                    group[key] = naming.placed(value, like=group.get(key))
        for place, attributes in self._attributes.items():
            attributes.write(saved["attributes"].get(place, {}), naming)

    def write_entries(self, entries: Mapping[str, Any], naming: Naming) -> None:
        """Only the optimizer knows where these go. Its loading may replace `state` and `param_groups`."""
        if entries:
            self.optimizer.load_state_dict(self.optimizer.state_dict() | naming.placed(entries))

    def move_to_host(self) -> None:
        """All of its tensors but the parameters. They are changed in place, wherever it refers to them."""
        for tensor in tensors_in([vars(self.optimizer), *map(vars, self._helpers.values())]):
            if not (tensor.is_cpu or isinstance(tensor, torch.nn.Parameter)):
                tensor.data = tensor.data.cpu().contiguous()
        for group in self.optimizer.param_groups:
            group |= {"capturable": False} if group.get("capturable") else {}

    def _write_state(self, saved: Mapping[Any, Any], naming: Naming) -> None:
        state = self.optimizer.state
        for key in [key for key in state if not naming.is_frozen(key)]:
            del state[key]  # first, so that the device need not hold both
        placed = naming.placed(saved)
        groups = [group for group in self.optimizer.param_groups if group.get("fused") or group.get("capturable")]
        counted_on_device = {id(parameter) for group in groups for parameter in group["params"]}
        for key, entry in placed.items():
            if id(key) not in counted_on_device and isinstance(entry, dict) and torch.is_tensor(entry.get("step")):
                entry["step"] = entry["step"].cpu()  # as torch does
        state.update(placed)

    def _is_own_attribute(self, key: str, value: Any) -> bool:
        """Not torch's, and not another name for `state` or `param_groups`."""
        if key in _STANDARD_ENTRIES:
            return False
        is_container = any(value is other.state or value is other.param_groups for other in self._with_nested())
        return not (is_container or key in _TORCH_ATTRIBUTES or key.startswith("_optimizer_"))

    def _find_helpers(self) -> dict[str, Any]:
        """By where they are."""
        places = self._own.current() | {"param_groups": self.optimizer.param_groups}
        return {f"{key}[{n}]": found for key, value in places.items() for n, found in enumerate(objects_in(value))}

    def _further_entries(self) -> dict[str, Any]:
        """Without those that only repeat, in another form, what is read directly."""
        read_directly = set(map(id, tensors_in([vars(optimizer) for optimizer in self._with_nested()])))

        def is_new(key: str, value: Any) -> bool:
            if key in _STANDARD_ENTRIES or (isinstance(value, dict) and value.keys() >= _STANDARD_ENTRIES):
                return False
            tensors = set(map(id, tensors_in(value)))
            return not tensors <= read_directly if tensors else bool(list(leaves(value)))

        return {key: value for key, value in self.optimizer.state_dict().items() if is_new(key, value)}

    def _with_nested(self) -> list[Optimizer]:
        return [self.optimizer, *(value for value in vars(self.optimizer).values() if isinstance(value, Optimizer))]


def _may_be_a_count(key: str, value: Any) -> bool:
    """Of the entries of `defaults`, where some optimizers keep one."""
    return key not in LOCAL_SETTINGS and not tensors_in(value)
