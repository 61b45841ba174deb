"""The schedulers, which are stepped together."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from averager.replica.documents import plain_part
from averager.replica.trees import objects_in

logger = logging.getLogger("averager")


class Schedule:
    def __init__(self, schedulers: Sequence[LRScheduler]) -> None:
        self._schedulers = list(schedulers)
        self._name = " + ".join(type(scheduler).__name__ for scheduler in schedulers)
        self.position = 0  # steps that the schedulers have been taken through

    def advance_to(self, position: int) -> None:
        for scheduler in self._schedulers:
            _step(scheduler, position - self.position)
        self.position = max(self.position, position)

    def snapshot(self) -> dict[str, Any] | None:
        if not self._schedulers:
            return None
        states = [_plain_state(_state_of(scheduler)) for scheduler in self._schedulers]
        return {"type": self._name, "state": states[0] if len(states) == 1 else {"each": states}}

    def check(self, saved: Any, position: Any) -> None:
        match position, saved:
            case int(), None:
                return
            case int(), {"type": str(name), "state": dict(state)}:
                states = state.get("each", ()) if len(self._schedulers) > 1 else [state]
                if name != self._name or list(map(type, states)) == [dict] * len(self._schedulers):
                    return
        raise ValueError("the scheduler's state is malformed")

    def restore(self, saved: Mapping[str, Any] | None, position: int) -> None:
        if not saved or saved["type"] != self._name:
            self.advance_to(position)
        else:
            states = saved["state"]["each"] if len(self._schedulers) > 1 else [saved["state"]]
            for scheduler, state in zip(self._schedulers, states, strict=True):
                self._restore_one(scheduler, state, position)
        self.position = position

    def _restore_one(self, scheduler: LRScheduler, saved: Mapping[str, Any], position: int) -> None:
        """An object in a scheduler's state, such as another scheduler, is not saved. Stepping brings it along."""
        own = _state_of(scheduler)
        if not own or objects_in(own):
            _step(scheduler, position - self.position)
            if position < self.position:
                name = type(scheduler).__name__
                logger.warning("Part of the state of %s is not saved, and cannot go back to step %d.", name, position)
        if own:
            scheduler.load_state_dict(_overlaid(_state_of(scheduler), saved))


def _state_of(scheduler: LRScheduler) -> dict[str, Any]:
    """A hand-written scheduler may have no more than `optimizer` and `step`."""
    return scheduler.state_dict() if hasattr(scheduler, "load_state_dict") else {}


def _step(scheduler: LRScheduler, times: int) -> None:
    # Torch warns if the optimizer has not stepped yet, but other trainers took the steps that this one misses.
    vars(scheduler.optimizer)["_opt_called"] = True
    for _ in range(times):
        scheduler.step()


def _plain_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """A scheduler that is made of others lists their states."""
    nested = {key: list(map(_plain_state, value)) for key, value in state.items() if _is_list_of_states(value)}
    return plain_part(state) | nested


def _overlaid(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `_plain_state`: what that left out, such as functions, comes from `own`."""
    whole = dict(own)
    for key, value in saved.items():
        if not _is_list_of_states(own.get(key)):
            whole[key] = value
        elif _is_list_of_states(value) and len(value) == len(own[key]):
            whole[key] = list(map(_overlaid, own[key], value))
    return whole


def _is_list_of_states(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
