"""What `Averager` and its optimizer share: the link, the run's settings, and the totals that status shows."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from averager.compression.compressors.base import Payload
from averager.compression.setting import Compression
from averager.wire import pb
from averager.wire.vector import padded
from averager_client._link.link import PeerLink
from averager_client._ranks.ranks import Ranks
from averager_client._rounds.inputs import SOURCE_DTYPES
from averager_client._rounds.pauses import Pauses
from averager_client._rounds.results import RoundResult
from averager_client._rounds.serials import OfferSerials
from averager_client._rounds.waits import Waits

OPTIMIZER_KEY = "(optimizer)"
_RECENT_SECONDS = 10.0  # over which the rate of samples and the share of waiting are smoothed


class TrainerContext:
    def __init__(
        self,
        link: PeerLink,
        compression: Compression,
        reduction: pb.Reduction.ValueType,
        timeout_seconds: float,
        ranks: Ranks | None,
    ):
        """Among `ranks`, only the first one's link is ever opened."""
        self.link, self.compression, self.reduction = link, compression, reduction
        self.timeout_seconds, self.ranks = timeout_seconds, ranks
        self.pauses = Pauses(None if ranks and ranks.rank else link)
        self.serials = itertools.count(1)  # of advertisements
        self._offer_serials = OfferSerials()
        self.stop_optimizer: Callable[[], None] | None = None  # set by the one optimizer that it serves
        self.before_leaving: Callable[[bool], None] = lambda is_hurried: None  # likewise
        self.cursors: Callable[[], Sequence[pb.Cursor]] = tuple  # likewise: those that its replica knows
        self.supply: object = None  # of its samplers, set by the first
        self.on_leaving = ExitStack()
        self.former_lineages: set[bytes] = set()  # of the optimizers that it has served before
        self.activity = pb.Activity(compression=str(compression))
        self.waits, self._waited_seconds = Waits(), 0.0  # as of the last round
        self._largest_values = 0
        self._last_round_at: float | None = None
        self._recent_samples = self._recent_waiting = self._recent_seconds = 0.0
        link.show(self.activity)

    def complete(self, offer: pb.Offer) -> pb.Offer:
        self.link.require_open()
        offer.serial, offer.reduction = self._offer_serials.next_for(offer.key), self.reduction
        offer.rank, offer.wire_dtype = self.compression.rank, self.compression.wire_dtype
        return offer

    def count(self, result: RoundResult, payload: Payload, weight: float, encoded_bytes: int) -> None:
        activity, now = self.activity, time.monotonic()
        values = sum(tensor.numel() for tensor in payload.everything.values())
        cycle_seconds = 0.0 if self._last_round_at is None else now - self._last_round_at
        self._last_round_at, waited_before, self._waited_seconds = now, self._waited_seconds, self.waits.total_seconds
        activity.rounds += 1
        activity.bytes_sent += result.bytes_sent
        activity.encoded_bytes += encoded_bytes
        activity.fp32_bytes += 4 * sum(padded(tensor.numel()) for tensor in payload.everything.values())
        activity.communication_seconds += result.seconds
        activity.compute_seconds += max(cycle_seconds - result.seconds, 0.0)

        is_main = values >= self._largest_values  # the gradients, not a loss that is averaged on another key
        if is_main and self.stop_optimizer is None:
            activity.source_dtypes[:] = sorted({SOURCE_DTYPES[tensor.dtype] for tensor in payload.tensors.values()})
        self._largest_values = max(self._largest_values, values)
        if cycle_seconds:  # nobody knows how long the first round's samples took
            kept = _RECENT_SECONDS / (_RECENT_SECONDS + cycle_seconds)
            self._recent_samples = kept * self._recent_samples + (weight if is_main else 0.0)
            self._recent_seconds = kept * self._recent_seconds + cycle_seconds
            activity.samples_per_second = self._recent_samples / self._recent_seconds
            self._recent_waiting = kept * self._recent_waiting + self._waited_seconds - waited_before
            activity.waiting_share = min(self._recent_waiting / self._recent_seconds, 1.0)
        self.link.show(activity)
