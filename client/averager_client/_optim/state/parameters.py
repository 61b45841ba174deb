"""Which of a module's parameters train, and under which names."""

from collections.abc import Mapping

import torch
from torch.nn.parameter import is_lazy

from averager.errors import ConfigError
from averager.replica.inner import WrappedOptimizers
from averager_client._optim.state.names import by_plain_name

Parameters = dict[str, torch.nn.Parameter]

_ADVICE = "Make a new optimizer on every trainer to go on."


def split_parameters(model: torch.nn.Module, wrapped: WrappedOptimizers) -> tuple[Parameters, Parameters]:
    """Those that train and those that are frozen, by name. Tied weights appear once."""
    named, optimized = by_plain_name(dict(model.named_parameters())), wrapped.parameter_ids
    own = set(map(id, named.values()))
    if strangers := [p for group in wrapped.groups for p in group["params"] if p.requires_grad and id(p) not in own]:
        raise ConfigError(
            f"{len(strangers)} of the inner optimizer's parameters are not the model's. Pass a module that holds "
            "them all, such as a torch.nn.ModuleList."
        )
    trainable = {name: p for name, p in named.items() if p.requires_grad and id(p) in optimized}
    if not trainable:
        raise ConfigError("The inner optimizer has no parameter that requires a gradient.")
    if odd := [name for name, parameter in trainable.items() if not parameter.is_floating_point()]:
        raise ConfigError(f"Parameter {odd[0]!r} has dtype {trainable[odd[0]].dtype}. Only real ones can be trained.")
    return trainable, {name: parameter for name, parameter in named.items() if name not in trainable}


def require_values(trainable: Mapping[str, torch.Tensor]) -> None:
    for name, parameter in trainable.items():
        if is_lazy(parameter):
            raise ConfigError(f"Parameter {name!r} is lazy, and no forward pass has given it a shape yet.")
        if parameter.is_meta:
            raise ConfigError(f"Parameter {name!r} is on the meta device. Only frozen parameters may be offloaded.")


class FixedParameters:
    """A run's parameters and their groups stay as they were when training began."""

    def __init__(self, wrapped: WrappedOptimizers, trainable: Parameters, frozen: Parameters) -> None:
        self._wrapped, self._trainable = wrapped, trainable
        self._groups, self._forms = self._current_groups(), self._current_forms()
        optimized = wrapped.parameter_ids
        self._frozen = {name: parameter for name, parameter in frozen.items() if id(parameter) in optimized}

    def check(self) -> None:
        if self._current_groups() != self._groups:
            raise ConfigError(f"The inner optimizer's parameter groups have changed since training began. {_ADVICE}")
        for name, before, now in zip(self._trainable, self._forms, self._current_forms(), strict=True):
            if now != before:
                found, expected = (f"{tuple(shape)} of {dtype} on {device}" for shape, dtype, device in (now, before))
                raise ConfigError(f"Parameter {name!r} was {expected} when training began, and is {found}. {_ADVICE}")
        for name, parameter in self._frozen.items():
            if parameter.requires_grad and parameter.grad is not None:
                raise ConfigError(f"Parameter {name!r} was frozen when training began. {_ADVICE}")

    def check_names(self, model: torch.nn.Module) -> None:
        """Training could go on under the old names, but no model could load its checkpoint."""
        named = by_plain_name(dict(model.named_parameters()))
        for name, parameter in self._trainable.items():
            if named.get(name) is not parameter:
                raise ConfigError(
                    f"Parameter {name!r} has been renamed or replaced since training began, as pruning does. {_ADVICE}"
                )

    def _current_groups(self) -> list[list[int]]:
        return [
            list(map(id, group["params"])) for state in self._wrapped.states for group in state.optimizer.param_groups
        ]

    def _current_forms(self) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
        return [(parameter.shape, parameter.dtype, parameter.device) for parameter in self._trainable.values()]
