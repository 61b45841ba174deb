"""What `average` and `average_async` return."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from averager.config.values import parse_number
from averager.errors import RoundTimeout
from averager_client._link.waiting import Deadline
from averager_client._rounds.waits import Waits

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    round: str
    """An id. Trainers that have the same one received the same bytes."""
    trainers: tuple[str, ...]
    """The names of those whose tensors are in the mean."""
    total_weight: float
    missed: int
    """Rounds of this key that went by without this trainer since its last."""
    attempts: int
    bytes_sent: int
    """Encoded values that left this process for this round."""
    seconds: float
    """From the call until the mean had arrived, waiting included."""


Write = Callable[[], RoundResult]


class RoundFuture:
    """A round that runs in the background. Only `average_async` makes one."""

    def __init__(self, work: Callable[[], Write], reason: Callable[[], str], waits: Waits) -> None:
        """`work` runs on a thread of its own, and returns the function that writes the tensors."""
        self._arrival: Future[Write] | None = on_own_thread(work)
        self._reason, self._waits = reason, waits
        self._result: RoundResult | None = None

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._arrival is None or self._arrival.done()

    def result(self, timeout: float | None = None) -> RoundResult:
        """Waits for the round and, the first time, overwrites the tensors with the mean.

        If this `timeout` passes, the round goes on and `result` can be called again.
        """
        if self._arrival is not None:
            seconds = math.inf if timeout is None else parse_number(timeout, "timeout", 0)
            with self._waits:
                has_arrived = Deadline(seconds).wait(self._arrival)
            if not has_arrived:
                message = f"The round is still running after {seconds:g} s: {self._reason()}."
                raise RoundTimeout(message, maybe_counted=True)
            self._result = self._arrival.result()()
            self._arrival = None  # lets go of the staged mean
        assert self._result is not None
        return self._result


def on_own_thread(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    threading.Thread(target=_run_into, args=(work, future), name="averager-round", daemon=True).start()
    return future


def _run_into(work: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:  # it belongs to whoever asks for the result
        future.set_exception(error)
