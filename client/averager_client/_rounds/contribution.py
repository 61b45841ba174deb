"""One contribution's dealings with the peer: offering each phase, waiting for it, and taking it back."""

from collections.abc import Sequence

from averager import errors, limits
from averager.compression.vectors import TensorVector, norm_before
from averager.peer.attachment import Attachment, error_for
from averager.peer.rounds import Mean
from averager.wire import pb
from averager.wire.vector import encoded_size
from averager_client._link import background
from averager_client._link.waiting import Deadline


class Call:
    """Its methods block, and never run on the background thread."""

    def __init__(self, attachment: Attachment, offer: pb.Offer, deadline: Deadline) -> None:
        """`offer` holds what all the phases have in common."""
        self.offer = offer
        self.trainer = attachment.trainer.id
        self.deadline = deadline
        self.bytes_sent = 0
        self.encoded_bytes = 0
        self.maybe_counted = False
        self._attachment = attachment
        self._offered = False  # whether the peer may still hold an offer

    def reduce(self, manifest: Sequence[pb.TensorSpec], vector: TensorVector, offer: pb.Offer) -> Mean:
        """`offer` holds what is particular to this phase."""
        offer.MergeFrom(self.offer)
        offer.values = len(vector)
        if offer.values > limits.VALUES:
            raise errors.TensorError(f"A round may have {limits.VALUES:,} values, found {offer.values:,}.")
        if offer.reduction == pb.REDUCTION_CLIPPED and offer.weight:
            offer.norm = norm_before(vector, offer.values - offer.exact_values)
        is_last = offer.phase != pb.PHASE_P
        self._offered = True
        future = background.submit(self._attachment.contribute(offer, manifest, vector))
        if not self.deadline.wait(future, self.reason):
            reason = self.withdraw()
            # The commit may have won the race, and then the call has simply succeeded.
            if not (isinstance(future.result(), Mean) and is_last):
                raise self.deadline.expired(reason, maybe_counted=self.maybe_counted)
        outcome = future.result()
        if outcome is None:
            raise errors.PeerError("The Averager was closed while this call was waiting.")
        self._offered = isinstance(outcome, Mean) and not is_last
        if not isinstance(outcome, Mean):
            raise error_for(outcome)
        self.bytes_sent += outcome.bytes_sent
        self.encoded_bytes += encoded_size(len(vector) - offer.exact_values, offer.wire_dtype) + 4 * offer.exact_values
        self.offer.failures = next(c.failures for c in outcome.plan.contributions if c.trainer == offer.trainer)
        return outcome

    def settle(self, serial: int) -> bool:
        """Whether an earlier contribution on this key was counted."""
        settling = self._attachment.settle(self.offer.key, serial)
        return self.deadline.run(settling, lambda: f"the last call's round has no verdict yet: {self.reason()}")

    def skip(self) -> None:
        self.withdraw()
        background.run(self._attachment.skip(self.offer.key, self.offer.serial))

    def withdraw(self) -> str:
        """Takes back whatever the peer still holds, and returns what that was waiting for."""
        if not self._offered:
            return ""
        withdrawal = background.run(self._attachment.withdraw(self.offer.key, self.offer.serial))
        self._offered, self.maybe_counted = False, withdrawal.maybe_counted
        return withdrawal.reason

    def reason(self) -> str:
        return background.run(self._attachment.reason(self.offer.key))
