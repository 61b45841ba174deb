"""One contribution's way through a round: `begin`, `wait`, and then `write`.

Until `commit` or `write`, nothing has changed. Leaving the `with` block withdraws an offer that is still open.
"""

import concurrent.futures
import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Self

import torch

from averager import limits
from averager.compression.chunks import Encoded, Mean
from averager.compression.compressors.base import Means, Named, Payload
from averager.compression.finite import require_finite
from averager.compression.vectors import TensorVector, norm_before
from averager.errors import AveragerError, NonFiniteError, StartAgain, TensorError
from averager.wire import pb
from averager.wire.clipping import shrink_of, with_weight
from averager.wire.formats import encoded_size
from averager.wire.phases import is_last, phase_number
from averager.wire.vector import length_of
from averager_client._link.background import uninterrupted
from averager_client._link.waiting import Deadline
from averager_client._rounds.context import TrainerContext
from averager_client._rounds.keys import KeyState
from averager_client._rounds.results import RoundResult


class Round(AbstractContextManager["Round"]):
    """Its methods never run on the background thread. The payload must not change until `commit` or `write`."""

    def __init__(self, trainer: TrainerContext, key: KeyState, offer: pb.Offer, deadline: Deadline) -> None:
        """`offer` holds what all the phases have in common."""
        self._trainer, self._link, self._key, self._deadline = trainer, trainer.link, key, deadline
        self._offer = trainer.complete(offer)
        self._future: concurrent.futures.Future[Mean | AveragerError] | None = None
        self._is_offered = False  # whether the peer may still hold an offer
        self._bytes_sent = self._encoded_bytes = 0
        self._is_committed = False
        self.plan = pb.Plan()  # of the last phase that has arrived
        self.means: list[Sequence[Encoded]] = []

    def __exit__(self, *_: object) -> None:
        self._withdraw()

    def begin(self, payload: Payload) -> Self:
        """Offers the first phase, and does not wait for the network."""
        with self._skipping_if_not_finite():
            self._payload, self._compressor = payload, self._key.compressor_for(payload, self._offer.weight)
            if self._key.unsettled is None:  # else the state is not final yet, and `wait` makes the offer
                self._offer_next_phase()
        return self

    def wait(self) -> RoundResult:
        """Goes through the remaining phases, until the whole mean is here."""
        with self._skipping_if_not_finite():
            if self._future is None:
                self._settle_last_call()
            while len(self.means) < self._compressor.phases:
                try:
                    self._receive(self._future or self._offer_next_phase())
                except StartAgain:
                    self.means, self.plan, self._offer.failures = [], pb.Plan(), self._offer.failures + 1
        plan, last_round, self._key.last_round = self.plan, self._key.last_round, self.plan.round
        result = RoundResult(
            round=f"{plan.round}:{plan.attempt}",
            trainers=tuple(contribution.name for contribution in with_weight(plan.contributions)),
            total_weight=sum(contribution.weight for contribution in plan.contributions),
            missed=max(plan.round - last_round - 1, 0) if last_round else 0,
            attempts=self._offer.failures + 1,
            bytes_sent=self._bytes_sent,
            seconds=self._deadline.elapsed_seconds,
        )
        self._trainer.count(result, self._payload, self._offer.weight, self._encoded_bytes)
        return result

    @torch.inference_mode()
    def commit(self) -> None:
        """Updates the compressor's state, once, and lets go of the payload."""
        if not self._is_committed:
            payload, self._payload, self._is_committed = self._payload, Payload({}), True
            shrink = shrink_of(self.plan, self._link.trainer.id)
            self._key.commit(self._compressor, self.means, payload.names_in(self.plan.step.unused), shrink)

    @torch.inference_mode()  # the one mode in which any tensor, even an inference tensor, can be written
    def write(self, into: Payload) -> None:
        self.commit()
        self._compressor.expand(self.means, into)

    def is_in(self, plan: pb.Plan) -> bool:
        return any((c.trainer, c.serial) == (self._link.trainer.id, self._offer.serial) for c in plan.contributions)

    def was_counted(self, deadline: Deadline) -> bool:
        """For a round that has ended here without a mean."""
        return self._link.was_counted(self._offer.key, self._offer.serial, deadline)

    def commit_late(self, plan: pb.Plan, means: Means) -> None:
        """For such a round, once its mean has come by another way."""
        self.plan, self.means = plan, list(means)
        self.commit()

    def give_up(self) -> None:
        """From any thread. Within a second `wait` ends as after a timeout."""
        self._deadline.seconds = min(self._deadline.seconds, self._deadline.elapsed_seconds)

    def require_finite(self, tensors: Named) -> None:
        """The check that `begin` makes too."""
        with self._skipping_if_not_finite():
            require_finite(tensors if self._offer.weight else {})

    def reason(self) -> str:
        return self._link.reason(self._offer.key)

    def _offer_next_phase(self) -> concurrent.futures.Future[Mean | AveragerError]:
        vector, offer = self._compressor.vector(self.means), copy.copy(self._offer)
        if len(vector) > limits.VALUES:
            raise TensorError(f"A round may have {limits.VALUES:,} values, found {len(vector):,}.")
        offer.phase, offer.basis = phase_number(len(self.means), self._compressor.phases), self.plan.attempt
        offer.digest, offer.values = self._key.digest, len(vector)
        if is_last(offer.phase):
            offer.exact_values = len(TensorVector(self._payload.exact.values()))
            correction = self._compressor.correction()
            self._key.unsettled = (offer.serial, correction) if correction else None
        if offer.reduction == pb.REDUCTION_CLIPPED and offer.weight:
            offer.norm = norm_before(vector, offer.values - offer.exact_values)
        self._is_offered = True
        self._future = self._link.offer(offer, self._key.manifest, vector)
        return self._future

    def _receive(self, future: concurrent.futures.Future[Mean | AveragerError]) -> None:
        withdrawal = None if self._deadline.wait(future, self.reason) else self._withdraw()
        self._future, mean = None, future.result()
        # After a timeout the commit may have won the race, and then the call has simply succeeded.
        if withdrawal and not (isinstance(mean, Mean) and is_last(mean.plan.phase)):
            raise self._deadline.expired(withdrawal.reason, maybe_counted=withdrawal.maybe_counted)
        self._is_offered = not is_last(mean.plan.phase) if isinstance(mean, Mean) else isinstance(mean, StartAgain)
        if not isinstance(mean, Mean):
            raise mean
        self.plan = mean.plan
        self.means.append(mean.chunks)
        self._offer.failures = next(c.failures for c in mean.plan.contributions if c.trainer == self._link.trainer.id)
        self._bytes_sent += mean.bytes_sent
        coded = length_of(mean.plan.shares) - mean.plan.exact_values
        self._encoded_bytes += encoded_size(coded, self._offer.wire_dtype) + 4 * mean.plan.exact_values

    def _settle_last_call(self) -> None:
        if unsettled := self._key.unsettled:
            serial, correction = unsettled
            if self._link.was_counted(self._offer.key, serial, self._deadline):
                with self._key.state_lock, uninterrupted():
                    correction()
            self._key.unsettled = None

    def _withdraw(self) -> pb.Withdrawal | None:
        withdrawal = self._link.withdraw(self._offer) if self._is_offered else None
        self._is_offered = False
        return withdrawal

    @contextmanager
    def _skipping_if_not_finite(self) -> Iterator[None]:
        try:
            with torch.inference_mode():
                yield
        except NonFiniteError:
            self._withdraw()
            self._link.skip(self._offer)  # the others need not wait
            raise
