"""Getting positions in a dataset from the leader, through the trainer's link."""

import concurrent.futures
import secrets
from typing import Protocol

from averager.wire import pb
from averager.wire.cursors import caught_up
from averager_client._link.waiting import Deadline
from averager_client._rounds.context import OPTIMIZER_KEY, TrainerContext


class PendingClaim(Protocol):
    """One that is on its way to the leader."""

    def wait(self) -> pb.Lease:
        """It is empty if the swarm has none to give. After an error it may be called again."""


class ClaimThroughLink:
    def __init__(self, trainer: TrainerContext, length: int, count: int) -> None:
        cursor = caught_up(pb.Cursor(length=length, seed=secrets.randbits(63)), trainer.cursors())
        claim = pb.Claim(cursor=cursor, count=count, ranks=trainer.ranks.size if trainer.ranks else 1)
        self._trainer = trainer
        self.answer: concurrent.futures.Future[pb.Lease] = trainer.link.claim(claim)

    def wait(self) -> pb.Lease:
        if not self.answer.done():
            with self._trainer.waits:
                deadline = Deadline(self._trainer.timeout_seconds)
                if not deadline.wait(self.answer, self._reason):
                    raise deadline.expired(self._reason())
        self._trainer.link.require_open()
        return self.answer.result()

    def _reason(self) -> str:
        return f"the sampler needs the leader to hand out data: {self._trainer.link.reason(OPTIMIZER_KEY)}"
