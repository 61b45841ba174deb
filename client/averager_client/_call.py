"""One contribution's dealings with the peer: its waits, its deadline, and taking it back."""

import concurrent.futures
import logging
import math
import time
from collections.abc import Sequence
from typing import TypeVar

from averager import errors
from averager.compression.setting import Compression
from averager.compression.vectors import TensorVector
from averager.peer.attachment import Attachment
from averager.peer.rounds import Mean
from averager.v1 import swarm_pb2 as pb
from averager.v1.tensor_pb2 import TensorSpec
from averager_client import _background

logger = logging.getLogger("averager")

T = TypeVar("T")

_FIRST_LOG_SECONDS = 15.0  # past the default patience, so that an ordinary wait stays quiet
_SLICE_SECONDS = 1.0  # Ctrl-C cannot interrupt a lock on Windows

_ERRORS: dict[int, type[errors.AveragerError]] = {
    pb.FAULT_MISMATCH: errors.MismatchError,
    pb.FAULT_NO_WEIGHT: errors.ConfigError,
    pb.FAULT_START_AGAIN: errors.StartAgain,
    pb.FAULT_RUN_ENDED: errors.RunEnded,
    pb.FAULT_AUTH: errors.AuthError,
    pb.FAULT_TENSOR: errors.TensorError,
}


class Call:
    """Its methods block, and never run on the background thread."""

    def __init__(
        self,
        attachment: Attachment,
        compression: Compression,
        key: str,
        serial: int,
        weight: float,
        timeout: float,
    ) -> None:
        self.key, self.serial, self.weight = key, serial, weight
        self.started_at = time.monotonic()
        self.bytes_sent = 0
        self.failures = 0
        self.maybe_counted = False
        self._attachment = attachment
        self._compression = compression
        self._timeout = timeout
        self._log_after = _FIRST_LOG_SECONDS
        self._offered = False  # whether the peer may still hold an offer

    def reduce(
        self,
        manifest: Sequence[TensorSpec],
        digest: bytes,
        vector: TensorVector,
        phase: pb.Phase.ValueType = pb.PHASE_WHOLE,
        basis: str = "",
    ) -> Mean:
        offer = pb.Offer(
            key=self.key,
            serial=self.serial,
            weight=self.weight,
            digest=digest,
            rank=self._compression.rank,
            values=len(vector),
            wire_dtype=self._compression.wire_dtype,
            phase=phase,
            basis=basis,
            failures=self.failures,
        )
        self._offered = True
        future = _background.submit(self._attachment.contribute(offer, manifest, vector))
        if not self._wait(future):
            reason = self.withdraw()
            # The commit may have won the race, and then the call has simply succeeded.
            if phase == pb.PHASE_P or not isinstance(future.result(), Mean):
                raise self._timed_out(reason)
        outcome = future.result()
        if outcome is None:
            raise errors.PeerError("The Averager was closed while this call was waiting.")
        self._offered = phase == pb.PHASE_P and isinstance(outcome, Mean)
        if not isinstance(outcome, Mean):
            raise _ERRORS.get(outcome.fault, errors.PeerError)(outcome.reason)
        self.bytes_sent += outcome.bytes_sent
        self.failures = max(self.failures, outcome.plan.failures)
        return outcome

    def settle(self, serial: int) -> bool:
        """Whether an earlier contribution on this key was counted."""
        future = _background.submit(self._attachment.settle(self.key, serial))
        try:
            if not self._wait(future):
                raise self._timed_out(f"the last call's round has no verdict yet: {self.reason()}")
            return future.result()
        finally:
            future.cancel()

    def skip(self) -> None:
        self.withdraw()
        _background.run(self._attachment.skip(self.key, self.serial))

    def withdraw(self) -> str:
        """Takes back whatever the peer still holds, and returns what that was waiting for."""
        if not self._offered:
            return ""
        withdrawal = _background.run(self._attachment.withdraw(self.key, self.serial))
        self._offered, self.maybe_counted = False, withdrawal.maybe_counted
        return withdrawal.reason

    def reason(self) -> str:
        return _background.run(self._attachment.reason(self.key))

    def _wait(self, future: concurrent.futures.Future[T]) -> bool:
        deadline = self.started_at + self._timeout
        while not _background.is_done_within(future, min(deadline - time.monotonic(), _SLICE_SECONDS)):
            if time.monotonic() >= deadline:
                return False
            if (waited := time.monotonic() - self.started_at) > self._log_after:
                self._log_after += min(self._log_after, 300.0)
                logger.warning("No round yet after %d s: %s.", math.floor(waited), self.reason())
        return True

    def _timed_out(self, reason: str) -> errors.RoundTimeout:
        fate = " The others may still receive a mean that holds this contribution." if self.maybe_counted else ""
        message = f"No round within {self._timeout:g} s: {reason.rstrip('.?')}. The tensors are unchanged.{fate}"
        return errors.RoundTimeout(message, maybe_counted=self.maybe_counted)
