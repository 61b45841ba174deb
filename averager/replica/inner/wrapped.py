"""The optimizers and schedulers that a script has handed over. They outlast any one replica that is built on them."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from averager.errors import ConfigError
from averager.replica.documents import plain_part
from averager.replica.inner.schedule import Schedule
from averager.replica.inner.state import LOCAL_SETTINGS, OptimizerState
from averager.replica.trees import optimizers_in


class WrappedOptimizers:
    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler]) -> None:
        self.optimizers = list(optimizers)
        self.name = " + ".join(type(optimizer).__name__ for optimizer in optimizers)
        self.states = [OptimizerState(optimizer) for optimizer in _with_nested(optimizers)]  # the given ones first
        self.with_modes: list[Any] = [o for o in optimizers if hasattr(type(o), "train") and hasattr(type(o), "eval")]
        for optimizer in optimizers:
            if isinstance(optimizer, torch.optim.LBFGS) or _needs_arguments(optimizer.step):
                raise _unsupported_step(optimizer)
        if sum(len(_parameter_ids([optimizer])) for optimizer in optimizers) != len(_parameter_ids(optimizers)):
            raise ConfigError("A parameter is in two of the inner optimizers. Give each parameter to one.")
        for scheduler in schedulers:
            if not any(getattr(scheduler, "optimizer", None) is state.optimizer for state in self.states):
                raise ConfigError("scheduler must be an instance that is built on the inner optimizer.")
            if _needs_arguments(scheduler.step):
                name = type(scheduler).__name__
                raise ConfigError(f"{name} needs an argument, so step it yourself. The learning rate travels anyway.")
        self.schedule = Schedule(schedulers)

    def step(self) -> None:
        for optimizer in self.optimizers:
            try:
                optimizer.step()
            except Exception as error:
                if "closure" in str(error).lower():  # SAM and its like declare it as optional
                    raise _unsupported_step(optimizer) from error
                raise

    @contextmanager
    def scaling_lr(self, scale: float) -> Iterator[None]:
        """Only inside, since a scheduler may build on the last rate, or overwrite it."""
        rates = [(group, group["lr"]) for group in self.groups if scale != 1 and group.get("lr") is not None]
        for group, rate in rates:
            group["lr"] = rate * scale
        try:
            yield
        finally:
            for group, rate in rates:
                group["lr"] = rate

    def switch_mode(self, mode: Literal["train", "eval"]) -> None:
        """Through their classes, since the wrapper takes over the instances' methods."""
        for optimizer in self.with_modes:
            getattr(type(optimizer), mode)(optimizer)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def state_by_name(self, parameters: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """The entries are the optimizers' own."""
        entries = {id(key): entry for optimizer in self.optimizers for key, entry in optimizer.state.items()}
        return {name: entries[id(parameter)] for name, parameter in parameters.items() if id(parameter) in entries}

    def hyperparameters(self) -> list[dict[str, Any]]:
        return [plain_part({k: _untensored(v) for k, v in g.items() if k not in LOCAL_SETTINGS}) for g in self.groups]

    def set_hyperparameters(self, groups: Sequence[Mapping[str, Any]]) -> None:
        for own, given in zip(self.groups, groups, strict=True):
            own.update({key: _like(own.get(key), value) for key, value in given.items() if key not in LOCAL_SETTINGS})

    @property
    def is_from_torch(self) -> bool:
        return all(type(optimizer).__module__.split(".")[:2] == ["torch", "optim"] for optimizer in self.optimizers)

    @property
    def multiplies_matrices(self) -> bool:
        """Whether one is known to."""
        return any(type(state.optimizer).__name__ in ("Muon", "Adafactor") for state in self.states)

    @property
    def runs_foreign_code(self) -> bool:
        """Torch's own optimizers draw no random numbers and touch no buffer, but any other or a hook may."""
        return not self.is_from_torch or self.has_hooks

    @property
    def can_step_in_parts(self) -> bool:
        """Torch's own treat each parameter by itself. A scheduler replaces `step` too, but only to note the call."""
        replaced = [vars(optimizer)["step"] for optimizer in self.optimizers if "step" in vars(optimizer)]
        is_watched = self.runs_foreign_code or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        return not is_watched and all(hasattr(step, "_wrapped_by_lr_sched") for step in replaced)

    @property
    def has_hooks(self) -> bool:
        return any(o._optimizer_step_pre_hooks or o._optimizer_step_post_hooks for o in self.optimizers)

    @property
    def parameter_ids(self) -> set[int]:
        return _parameter_ids(self.optimizers)


def _unsupported_step(optimizer: Optimizer) -> ConfigError:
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
