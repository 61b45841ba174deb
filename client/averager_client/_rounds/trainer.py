"""What `Averager` and the optimizers share: the attachment to the peer, and running one round on it."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from averager.compression.setting import Compression
from averager.errors import PeerError
from averager.tasks import Tasks
from averager.wire import pb
from averager_client._link import background
from averager_client._link.connection import Connection
from averager_client._link.waiting import Deadline
from averager_client._rounds.contribution import Call
from averager_client._rounds.inputs import SOURCE_DTYPES
from averager_client._rounds.results import RoundResult
from averager_client._rounds.sequence import KeyRounds, Load, Outcome

OPTIMIZER_KEY = "(optimizer)"
_RECENT_SECONDS = 10.0  # over which the rate of samples is smoothed


@dataclass(frozen=True)
class Arrival:
    """A committed round whose mean has not been written yet."""

    result: RoundResult
    outcome: Outcome
    commit: Callable[[], None]  # updates the compressor's state. `write` does it first, if it is still to do.
    write: Callable[[Load], None]


class Trainer:
    def __init__(
        self,
        connection: Connection,
        compression: Compression,
        reduction: pb.Reduction.ValueType,
        timeout_seconds: float,
    ) -> None:
        self.reduction = reduction
        self.attachment = connection.attachment
        self.compression = compression
        self.timeout_seconds = timeout_seconds
        self.serials = itertools.count(1)
        self.is_closed = False
        self.tasks = Tasks()  # on the background thread. They end with the trainer.
        self.transfers = Tasks()  # the same, but closing lingers for these
        self.stop_optimizer: Callable[[], None] | None = None  # set by the one optimizer that it serves
        self.activity = pb.Activity(compression=str(compression))
        self._connection = connection
        self._largest_values = 0
        self._last_round_at: float | None = None
        self._recent_samples = self._recent_seconds = 0.0
        self.show_activity()

    def call(self, offer: pb.Offer, deadline: Deadline) -> Call:
        self.require_open()
        offer.serial, offer.reduction = next(self.serials), self.reduction
        offer.rank, offer.wire_dtype = self.compression.rank, self.compression.wire_dtype
        return Call(self.attachment, offer, deadline)

    def run(self, sequence: KeyRounds, call: Call, load: Load) -> Arrival:
        with torch.inference_mode():  # the one mode in which any tensor, even an inference tensor, can be written
            outcome, commit, write = sequence.run(call, load)
        plan = outcome.plan
        result = RoundResult(
            round=f"{plan.round}:{plan.attempt}",
            trainers=tuple(contribution.name for contribution in plan.contributions if contribution.weight),
            total_weight=sum(contribution.weight for contribution in plan.contributions),
            missed=max(plan.round - sequence.last_round - 1, 0) if sequence.last_round else 0,
            attempts=call.offer.failures + 1,
            bytes_sent=call.bytes_sent,
            seconds=call.deadline.elapsed_seconds,
        )
        sequence.last_round = plan.round
        self._count(call, load, result)
        return Arrival(result, outcome, torch.inference_mode()(commit), torch.inference_mode()(write))

    def show_activity(self) -> None:
        """It rides on the next message to the leader."""
        activity = pb.Activity()
        activity.CopyFrom(self.activity)
        background.soon(lambda: self.attachment.trainer.activity.CopyFrom(activity))

    def require_open(self) -> None:
        if self.is_closed:
            raise PeerError("This Averager is closed. Make a new one.")

    def close(self, linger_seconds: float, *, clean: bool) -> None:
        async def close() -> None:
            await self.transfers.finish(linger_seconds)
            await self.tasks.finish(0)
            await self.transfers.finish(0)
            await self._connection.close(clean)

        self.is_closed = True
        background.run(close())

    def _count(self, call: Call, load: Load, result: RoundResult) -> None:
        activity, now = self.activity, time.monotonic()
        values = sum(tensor.numel() for tensor in (*load.tensors.values(), *load.exact.values()))
        cycle_seconds = 0.0 if self._last_round_at is None else now - self._last_round_at
        self._last_round_at = now
        activity.rounds += 1
        activity.bytes_sent += result.bytes_sent
        activity.encoded_bytes += call.encoded_bytes
        activity.fp32_bytes += 4 * values
        activity.communication_seconds += result.seconds
        activity.compute_seconds += max(cycle_seconds - result.seconds, 0.0)

        is_main = values >= self._largest_values  # as opposed to a loss that is averaged on the side
        if is_main and self.stop_optimizer is None:
            activity.source_dtypes[:] = sorted({SOURCE_DTYPES[tensor.dtype] for tensor in load.tensors.values()})
        self._largest_values = max(self._largest_values, values)
        if cycle_seconds:  # nobody knows how long the first round's samples took
            kept = _RECENT_SECONDS / (_RECENT_SECONDS + cycle_seconds)
            self._recent_samples = kept * self._recent_samples + (call.offer.weight if is_main else 0.0)
            self._recent_seconds = kept * self._recent_seconds + cycle_seconds
            activity.samples_per_second = self._recent_samples / self._recent_seconds
        self.show_activity()
