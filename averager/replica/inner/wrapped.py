"""The optimizers and schedulers that a script has handed over. They outlast any one replica that is built on them."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from averager.errors import ConfigError
from averager.replica.inner.schedule import Schedule
from averager.replica.inner.state import OptimizerState
from averager.replica.inner.trees import optimizers_in


class WrappedOptimizers:
    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler]) -> None:
        self.optimizers = list(optimizers)
        self.name = " + ".join(type(optimizer).__name__ for optimizer in optimizers)
        self.layers = [OptimizerState(layer) for layer in _with_nested(optimizers)]
        self.with_modes: list[Any] = [o for o in optimizers if hasattr(o, "train") and hasattr(o, "eval")]
        for optimizer in optimizers:
            if isinstance(optimizer, torch.optim.LBFGS) or _needs_arguments(optimizer.step):
                raise unsupported_step(optimizer)
        if sum(len(_parameter_ids([optimizer])) for optimizer in optimizers) != len(_parameter_ids(optimizers)):
            raise ConfigError("A parameter is in two of the inner optimizers. Give each parameter to one.")
        for scheduler in schedulers:
            if not any(getattr(scheduler, "optimizer", None) is layer.optimizer for layer in self.layers):
                raise ConfigError("scheduler must be an instance that is built on the inner optimizer.")
            if _needs_arguments(scheduler.step):
                name = type(scheduler).__name__
                raise ConfigError(f"{name} needs an argument, so step it yourself. The learning rate travels anyway.")
        self.schedule = Schedule(schedulers)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def is_all_torch(self) -> bool:
        """Whether a step runs only torch's own code, which draws no random numbers."""
        return all(
            type(optimizer).__module__.startswith("torch.optim.")
            and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            for optimizer in self.optimizers
        )

    @property
    def parameter_ids(self) -> set[int]:
        return _parameter_ids(self.optimizers)


def unsupported_step(optimizer: Optimizer) -> ConfigError:
    name = type(optimizer).__name__
    return ConfigError(f"{name} cannot be the inner optimizer: a step must follow from one gradient, with no closure.")


def _with_nested(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Breadth first, so the given ones lead. An optimizer such as Lookahead keeps another in an attribute."""
    found = list(optimizers)
    for optimizer in found:
        for nested in optimizers_in(vars(optimizer)):
            if not any(nested is known for known in found):
                found.append(nested)
    return found


def _parameter_ids(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}


def _needs_arguments(method: Any) -> bool:
    """Torch's schedulers replace `step` by a plain function, whose signature then begins with `self`."""
    parameters = inspect.signature(method).parameters.values()
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self" for p in parameters)
