"""Shows the wrapped optimizers as one torch optimizer, for scalers, schedulers and frameworks."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from averager.errors import ConfigError
from averager.replica.inner import WrappedOptimizers


class _JoinedState(ChainMap[Any, Any]):
    """Each optimizer's state is a `defaultdict`, which must not be asked for another's parameter."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        super().__init__(*(optimizer.state for optimizer in optimizers))
        self._owners = {id(p): o.state for o in optimizers for group in o.param_groups for p in group["params"]}

    def __getitem__(self, key: Any) -> Any:
        return self._holder(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._holder(key)[key] = value

    def _holder(self, key: Any) -> Any:
        if id(key) in self._owners:
            return self._owners[id(key)]
        return next((state for state in self.maps if key in state), self.maps[0])


def _forwarded(name: str, join: Callable[[list[Any]], Any]) -> Any:
    """A property, because an optimizer's `load_state_dict` replaces these objects."""

    def read(facade: "OptimizerFacade") -> Any:
        optimizers = facade._optimizers
        return getattr(optimizers[0], name) if len(optimizers) == 1 else join(optimizers)

    def write(facade: "OptimizerFacade", value: Any) -> None:
        if len(facade._optimizers) > 1:
            raise ConfigError(f"inner is a list, so set {name} on one of its optimizers.")
        setattr(facade._optimizers[0], name, value)

    return property(read, write)


class OptimizerFacade(torch.optim.Optimizer):
    param_groups = _forwarded("param_groups", lambda optimizers: [g for o in optimizers for g in o.param_groups])
    _state = _forwarded("state", _JoinedState)
    defaults = _forwarded("defaults", lambda optimizers: ChainMap(*(o.defaults for o in optimizers)))
    _step_supports_amp_scaling = False  # else a GradScaler would leave the unscaling to this class

    def __init__(self, wrapped: WrappedOptimizers, *, shows_state: bool) -> None:
        """State that is offloaded must not show, or a framework would move it to the model's device."""
        # The base class sets up its hooks, and fills in attributes that must not reach the inner optimizers.
        self._optimizers: list[Any] = [SimpleNamespace()]
        super().__init__([{"params": []}], {})
        self._wrapped, self._optimizers, self._shows_state = wrapped, wrapped.optimizers, shows_state

    @property
    def state(self) -> Any:
        return self._state if self._shows_state else defaultdict(dict)

    @state.setter
    def state(self, state: Any) -> None:
        self._state = state

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self._optimizers:
            # A wrapping optimizer's may take no argument.
            optimizer.zero_grad() if set_to_none else optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_wrapped"):
            raise ConfigError("A run's parameters are fixed. Add the group to the inner optimizer, and wrap it anew.")

    def __getstate__(self) -> NoReturn:
        raise ConfigError(
            f"A {type(self).__name__} is connected to its run, so it cannot be pickled or copied. "
            "Save its state_dict() instead."
        )
