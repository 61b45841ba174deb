"""Which donor to ask next, and when to stop asking."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence

from averager.errors import AveragerError, ConfigError, DonorFailed, MismatchError, PeerError, Unsendable
from averager.text import sentence
from averager.wire import pb
from averager_client._link import background
from averager_client._link.waiting import Deadline

logger = logging.getLogger("averager")

_TRIES_A_DONOR = 3


class Retries:
    """A download that breaks off is tried again until the timeout. A donor that names a cause gets a few tries."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._failures = Counter[str]()
        self._deadline: Deadline | None = None  # it runs while downloads fail

    def next_request(self, donors: Sequence[pb.Donor]) -> pb.StateRequest:
        """Every other try goes through the leader, which may reach a donor that this peer cannot."""
        donor = min(donors, key=lambda donor: self._failures[donor.trainer])
        return pb.StateRequest(donor=donor, via_leader=self._failures[donor.trainer] % 2 == 1, knows_lr_scale=True)

    def succeeded(self) -> None:
        self._deadline = None

    def failed(self, donor: pb.Donor, error: AveragerError) -> None:
        """Pauses before the next try, or raises the error for the caller."""
        self._failures[donor.trainer] += 1
        reason, failures = f"catching up from {donor.name!r} failed: {error}", self._failures.total()
        if isinstance(error, DonorFailed | MismatchError) and self._failures[donor.trainer] >= _TRIES_A_DONOR:
            kind = {Unsendable: ConfigError, MismatchError: MismatchError}.get(type(error), PeerError)
            raise kind(sentence(reason.rstrip("."))) from None  # it is the donor with the fewest failures
        if failures.bit_count() == 1:  # at each power of two
            logger.warning("Trying again, after %s.", reason.rstrip("."))
        deadline = self._deadline = self._deadline or Deadline(self._timeout_seconds)
        if deadline.elapsed_seconds >= deadline.seconds and failures > 1:
            raise deadline.expired(reason)
        background.run(asyncio.sleep(min(0.02 * 2 ** min(failures, 6), 1.0)))
