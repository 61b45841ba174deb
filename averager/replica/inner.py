"""Reading and writing the inner optimizer and its scheduler as plain values."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from averager.errors import ConfigError, MismatchError
from averager.replica.documents import NotPlain, plain_copy
from averager.replica.weights import Weights, laid_out_like

# Not synchronised: these only select an implementation, or name parameters.
_LOCAL_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


class InnerOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None, weights: Weights) -> None:
        self._optimizer, self._scheduler, self._weights = optimizer, scheduler, weights
        self.scheduled = 0  # steps that the scheduler has been taken through
        if optimizer.state:  # some optimizers build their state at once, in the parameters' narrow dtype
            self.load_state(self.state())

    def describe(self) -> str:
        """What must be equal on all trainers, in words."""
        trainable = set(map(id, self._weights.parameters.values()))
        sizes = [sum(id(p) in trainable for p in group["params"]) for group in self._optimizer.param_groups]
        return f"{type(self._optimizer).__name__} with groups of {sizes} parameters"

    def step(self, gradients: Mapping[str, torch.Tensor]) -> None:
        if isinstance(self._optimizer, torch.optim.SparseAdam):
            gradients = {name: g if g.is_sparse else g.to_sparse(1) for name, g in gradients.items()}
        else:  # a sparse gradient would make momentum sparse too
            gradients = {name: g.to_dense() for name, g in gradients.items()}
        device = next(iter(self._weights.parameters.values())).device
        with self._weights.at_full_precision(gradients), torch.autocast(device.type, enabled=False):
            self._optimizer.step()

    def schedule_to(self, position: int) -> None:
        while self.scheduled < position:
            self.scheduled += 1
            if self._scheduler is not None:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Detected call of")  # others took the steps that it misses
                    self._scheduler.step()

    def hyperparameters(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [_plain_part({k: _untensored(v) for k, v in g.items() if k not in _LOCAL_SETTINGS}) for g in groups]

    def set_hyperparameters(self, groups: Sequence[Mapping[str, Any]]) -> None:
        for own, given in zip(self._optimizer.param_groups, groups, strict=True):
            own.update({key: _like(own.get(key), value) for key, value in given.items() if key not in _LOCAL_SETTINGS})

    def state(self) -> dict[str, Any]:
        """By parameter name. Its tensors are the optimizer's own."""
        state = self._optimizer.state
        return {name: state[parameter] for name, parameter in self._weights.parameters.items() if parameter in state}

    def snapshot(self) -> dict[str, Any]:
        try:
            state = plain_copy(self.state())
        except NotPlain as error:
            raise ConfigError(f"The inner optimizer's state holds {error}, which cannot be saved or sent.") from None
        scheduler = self._scheduler and {
            "type": type(self._scheduler).__name__,
            "state": _plain_part(self._scheduler.state_dict()),
        }
        return {
            "type": type(self._optimizer).__name__,
            "state": state,
            "groups": self.hyperparameters(),
            "scheduled": self.scheduled,
            "scheduler": scheduler,
        }

    def check(self, snapshot: Mapping[str, Any]) -> None:
        if snapshot["type"] != (kind := type(self._optimizer).__name__):
            raise MismatchError(f"The state is for the inner optimizer {snapshot['type']}, and this one is {kind}.")
        saved, own = len(snapshot["groups"]), len(self._optimizer.param_groups)
        if saved != own:
            raise MismatchError(f"The state has {saved} parameter groups, and the inner optimizer {own}.")
        if not all(isinstance(part, dict) for part in (*snapshot["state"].values(), *snapshot["groups"])):
            raise ValueError("the optimizer's state is not made of dictionaries")
        match snapshot["scheduled"], snapshot["scheduler"]:
            case int(), None | {"type": str(), "state": dict()}:
                return
        raise ValueError("the scheduler's state is malformed")

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self.load_state(snapshot["state"])
        saved, scheduler = snapshot["scheduler"], self._scheduler
        if scheduler is not None and saved and saved["type"] == type(scheduler).__name__:
            scheduler.load_state_dict(_overlaid(scheduler.state_dict(), saved["state"]))
        else:
            self.schedule_to(snapshot["scheduled"])
        self.scheduled = snapshot["scheduled"]
        self.set_hyperparameters(snapshot["groups"])

    def load_state(self, state: Mapping[str, Any]) -> None:
        optimizer, parameters = self._optimizer, self._weights.parameters
        everyone = (parameter for group in optimizer.param_groups for parameter in group["params"])
        index = {id(parameter): number for number, parameter in enumerate(everyone)}
        indexed = {index[id(p)]: _fitted(p, state[name]) for name, p in parameters.items() if name in state}
        groups = optimizer.param_groups
        with self._weights.at_full_precision({}):  # torch casts the state to the parameters' dtype
            optimizer.load_state_dict({"state": indexed, "param_groups": optimizer.state_dict()["param_groups"]})
        optimizer.param_groups = groups  # torch has made copies, and the user may hold on to the originals


def _fitted(parameter: torch.Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: laid_out_like(parameter, v) if isinstance(v, torch.Tensor) else v for key, v in entry.items()}


def _plain_part(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out what is not plain, such as functions. A scheduler that is made of others lists their states."""
    part: dict[str, Any] = {}
    for key, value in mapping.items():
        with suppress(NotPlain):
            part[key] = list(map(_plain_part, value)) if _is_list_of_states(value) else plain_copy(value)
    return part


def _overlaid(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `_plain_part`: what that left out comes from `own`."""
    whole = dict(own)
    for key in own.keys() & saved.keys():
        if not _is_list_of_states(own[key]):
            whole[key] = saved[key]
        elif _is_list_of_states(saved[key]) and len(saved[key]) == len(own[key]):
            whole[key] = list(map(_overlaid, own[key], saved[key]))
    return whole


def _is_list_of_states(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _untensored(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return type(value)(map(_untensored, value)) if type(value) in (list, tuple) else value


def _like(own: Any, value: Any) -> Any:
    """A value that has come as JSON, in the form that this optimizer keeps it in."""
    if isinstance(own, torch.Tensor):
        return own.copy_(torch.tensor(value, dtype=own.dtype))
    if isinstance(own, tuple) and isinstance(value, list | tuple) and len(own) == len(value):
        return tuple(map(_like, own, value))
    return value
