"""Blocking on the background thread's work: bounded, interruptible, and with its reason in the log."""

import concurrent.futures
import logging
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from averager.errors import RoundTimeout
from averager_client._link import background
from averager_client._link.errands import run_errands

logger = logging.getLogger("averager")

T = TypeVar("T")

_FIRST_LOG_SECONDS = 15.0  # past the default patience, so that an ordinary wait stays quiet
_SLICE_SECONDS = 1.0  # Ctrl-C cannot interrupt a lock on Windows


class Deadline:
    def __init__(self, seconds: float, *, is_quiet: bool = False, is_unattended: bool = False) -> None:
        """An unattended wait has a thread to itself, and wakes only to log. There may be a thousand of those."""
        self.seconds = seconds
        self._slice_seconds = _FIRST_LOG_SECONDS if is_unattended else _SLICE_SECONDS
        self._started_at = time.monotonic()
        self._log_after = math.inf if is_quiet else _FIRST_LOG_SECONDS

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._started_at

    def wait(self, future: concurrent.futures.Future[Any], reason: Callable[[], str] | None = None) -> bool:
        """Returns whether the future was done in time. With a `reason`, a long wait is logged."""
        while not concurrent.futures.wait([future], min(self.seconds - self.elapsed_seconds, self._slice_seconds)).done:
            run_errands()
            if not self.has_time_left(reason):
                return False
        return True

    def has_time_left(self, reason: Callable[[], str] | None) -> bool:
        """For each turn of a wait."""
        if self.elapsed_seconds >= self.seconds:
            return False
        if reason and self.elapsed_seconds > self._log_after:
            self._log_after += min(self._log_after, 300.0)
            logger.warning("No round yet after %d s: %s.", self.elapsed_seconds, reason().rstrip("."))
        return True

    def run(self, coroutine: Coroutine[Any, Any, T], reason: Callable[[], str]) -> T:
        """For work that can simply be cancelled."""
        future = background.submit(coroutine)
        try:
            if not self.wait(future, reason):
                raise self.expired(reason())
            return future.result()
        finally:
            future.cancel()

    def expired(self, reason: str, *, maybe_counted: bool = False) -> RoundTimeout:
        stop = "" if reason.endswith((".", "?")) else "."
        fate = " The others may still receive a mean that holds this contribution." if maybe_counted else ""
        message = f"No round within {self.seconds:g} s: {reason}{stop} The tensors are unchanged.{fate}"
        return RoundTimeout(message, maybe_counted=maybe_counted)
