"""Reading and writing the inner optimizer and its scheduler as plain values."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from averager.errors import ConfigError, MismatchError
from averager_client._training.documents import NotPlain, plain_copy, plain_entries
from averager_client._training.weights import Weights

# These choose an implementation or name parameters. They are each trainer's own business.
_LOCAL_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


class Inner:
    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None, weights: Weights) -> None:
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._weights = weights
        self.scheduled = 0  # steps that the scheduler has been taken through
        if optimizer.state:  # some optimizers build their state at once, in the parameters' narrow dtype
            self.load_state(self.state())

    def step(self, gradients: Mapping[str, torch.Tensor | None]) -> None:
        if isinstance(self._optimizer, torch.optim.SparseAdam):
            gradients = {name: g if g is None or g.is_sparse else g.to_sparse(1) for name, g in gradients.items()}
        with self._weights.at_full_precision(gradients):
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
        return [plain_entries({k: _untensored(v) for k, v in g.items() if k not in _LOCAL_SETTINGS}) for g in groups]

    def set_hyperparameters(self, groups: Sequence[Mapping[str, Any]]) -> None:
        for own, given in zip(self._optimizer.param_groups, groups, strict=True):
            for key in (own.keys() & given.keys()) - _LOCAL_SETTINGS:
                own[key] = _like(own[key], given[key])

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
            "state": plain_entries(self._scheduler.state_dict()),
        }
        return {"state": state, "groups": self.hyperparameters(), "scheduled": self.scheduled, "scheduler": scheduler}

    def check(self, snapshot: Mapping[str, Any]) -> None:
        saved, own = len(snapshot["groups"]), len(self._optimizer.param_groups)
        if saved != own:
            raise MismatchError(f"The state has {saved} parameter groups, and the inner optimizer {own}.")
        if not all(isinstance(part, dict) for part in (*snapshot["state"].values(), *snapshot["groups"])):
            raise ValueError("the optimizer's state is not made of dictionaries")

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self.load_state(snapshot["state"])
        saved, scheduler = snapshot["scheduler"], self._scheduler
        if scheduler is not None and saved and saved["type"] == type(scheduler).__name__:
            own = scheduler.state_dict()
            scheduler.load_state_dict(own | {key: value for key, value in saved["state"].items() if key in own})
        else:
            self.schedule_to(snapshot["scheduled"])
        self.scheduled = snapshot["scheduled"]
        self.set_hyperparameters(snapshot["groups"])

    def load_state(self, state: Mapping[str, Any]) -> None:
        optimizer, parameters = self._optimizer, self._weights.parameters
        everyone = (parameter for group in optimizer.param_groups for parameter in group["params"])
        index = {id(parameter): number for number, parameter in enumerate(everyone)}
        indexed = {index[id(parameters[name])]: entry for name, entry in state.items() if name in parameters}
        with self._weights.at_full_precision({}):  # torch casts the state to the parameters' dtype
            optimizer.load_state_dict({"state": indexed, "param_groups": optimizer.state_dict()["param_groups"]})


def _untensored(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return tuple(map(_untensored, value)) if isinstance(value, tuple) else value


def _like(own: Any, value: Any) -> Any:
    """A value that has come as JSON, in the form that this optimizer keeps it in."""
    if isinstance(own, torch.Tensor):
        return own.copy_(torch.tensor(value, dtype=own.dtype))
    if isinstance(own, tuple) and isinstance(value, list | tuple) and len(own) == len(value):
        return tuple(map(_like, own, value))
    return value
