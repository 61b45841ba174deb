"""A trainer's place at a peer in the same process. Trainers in other processes reach one through `TrainerService`.

- It has at most one contribution under way for each key.
- A serial that was withdrawn is not offered again.
"""

import secrets
from collections.abc import Callable, Sequence

from averager import errors, limits
from averager.compression.vectors import Source
from averager.peer.driver import Driver
from averager.peer.rounds import Outcome, Rounds
from averager.peer.transfer import StateTransfer
from averager.transport.pipes import Pipe
from averager.wire import pb
from averager.wire.features import LEASES
from averager.wire.greetings import is_dialable

LINGER_SECONDS = 5.0

_ERRORS: dict[int, type[errors.AveragerError]] = {
    pb.FAULT_MISMATCH: errors.MismatchError,
    pb.FAULT_NO_WEIGHT: errors.NoWeight,
    pb.FAULT_START_AGAIN: errors.StartAgain,
    pb.FAULT_RUN_ENDED: errors.RunEnded,
    pb.FAULT_AUTH: errors.AuthError,
    pb.FAULT_TENSOR: errors.TensorError,
    pb.FAULT_BEHIND: errors.Behind,
}


def error_for(refusal: pb.Refusal) -> errors.AveragerError:
    return _ERRORS.get(refusal.fault, errors.PeerError)(refusal.reason)


class LocalAttachment:
    def __init__(self, driver: Driver, rounds: Rounds, transfer: StateTransfer, trainer: pb.Trainer) -> None:
        self.trainer = trainer  # the leader may change its name
        self._driver, self._rounds, self._transfer = driver, rounds, transfer
        self._member = driver.node.member
        self._withdrawn: dict[str, int] = {}  # the last serial of each key
        with driver.input():
            self._member.attach(trainer)

    @property
    def address(self) -> str:
        """Where others can join. Empty when the peer is outbound-only."""
        me = self._driver.node.peers.me
        return me.address if is_dialable(me) else ""

    @property
    def is_attached(self) -> bool:
        return self._is_hosted and not self.trainer.leaving

    async def contribute(self, offer: pb.Offer, manifest: Sequence[pb.TensorSpec], source: Source) -> Outcome:
        # A remote trainer's withdrawal can overtake its upload. It has then been told that nothing will count.
        if not self.is_attached or offer.serial <= self._withdrawn.get(offer.key, -1):
            return None
        offer.trainer = self.trainer.id
        return await self._rounds.contribute(offer, manifest, source)

    async def withdraw(self, key: str, serial: int) -> pb.Withdrawal:
        """Ends `contribute` promptly. It is also due when a trainer gives up between two phases."""
        self._withdrawn.pop(key, None)
        self._withdrawn[key] = serial
        if len(self._withdrawn) > limits.OFFERS_A_PEER:
            del self._withdrawn[next(iter(self._withdrawn))]
        maybe_counted = self._member.maybe_counted(self.trainer.id, key, serial)
        withdrawal = pb.Withdrawal(reason=await self.reason(key), maybe_counted=maybe_counted)
        if self._member.serial_offered(self.trainer.id, key) == serial:
            self._rounds.withdraw(self.trainer.id, key)
        return withdrawal

    async def settle(self, key: str, serial: int) -> bool:
        """Whether a withdrawn contribution was counted, once that is decided."""
        await self._until(lambda: not self._member.is_unsettled(self.trainer.id, key))
        return self._driver.node.ledger.has_counted(self.trainer.id, key, serial)

    async def skip(self, key: str, serial: int) -> None:
        """Tells the next round not to wait for this trainer."""
        offer = pb.Offer(trainer=self.trainer.id, key=key, serial=serial, state=pb.OFFER_STATE_SKIPPING)
        if self.is_attached:
            with self._driver.input():
                self._member.offer(offer)

    async def pause(self, paused: bool) -> None:
        if self.is_attached and paused != self.trainer.paused:
            with self._driver.input():
                self._member.pause(self.trainer.id, paused)

    async def reason(self, key: str) -> str:
        return self.reasons().get(key) or "; ".join(self._driver.node.troubles()) or "waiting for the leader"

    def reasons(self) -> dict[str, str]:
        return self._driver.node.reasons(self.trainer.id)

    async def status(self) -> pb.Status:
        return await self._driver.status()

    async def publish(self, training: pb.Training, *, confirm: bool) -> pb.HeadStatus:
        """With `confirm`, waits for the leader's answer to it. Else returns the last answer, or an empty one."""

        def status() -> pb.HeadStatus:
            return (self.is_attached and self._member.trainers[self.trainer.id].head_status) or pb.HeadStatus()

        if self.is_attached:
            with self._driver.input():
                self._member.publish(self.trainer.id, training)
        if confirm:
            await self._until(lambda: status().serial >= training.serial or self._is_last_one_left())
            if self.is_attached and self._is_last_one_left():  # it is its own head, and its next offer will be refused
                return pb.HeadStatus(serial=training.serial, history_id=training.history.id)
        return status()

    async def claim(self, claim: pb.Claim) -> pb.Lease:
        """Waits for the leader's answer. It is empty if nobody can give one."""

        def lease() -> pb.Lease | None:
            return self._member.trainers[self.trainer.id].lease_for(claim) if self.is_attached else None

        def is_in_vain() -> bool:
            leadership = self._driver.node.leadership
            return LEASES not in leadership.leader.features if leadership else self._is_last_one_left()

        claim.serial = int.from_bytes(secrets.token_bytes(8))  # no count would outlast a server's restart
        if self.is_attached:
            with self._driver.input():
                self._member.claim(self.trainer.id, claim)
        await self._until(lambda: lease() is not None or is_in_vain())
        return lease() or pb.Lease()

    async def take(self, request: pb.StateRequest) -> Pipe:
        return self._transfer.take(request)

    async def next_request(self) -> tuple[pb.StateRequest, Pipe]:
        return await self._transfer.next_request(self.trainer.id)

    async def close(self, *, clean: bool = True) -> None:
        """Waits until a leader has released the trainer, so that the others can tell a run's end from a crash."""
        if not clean:
            self.drop()
        if not self.is_attached:
            return
        self._rounds.withdraw_all(self.trainer.id)
        with self._driver.input() as node:
            self._member.depart(self.trainer.id)
        await self._driver.updated.until(lambda: not self._is_hosted or node.is_stranded, LINGER_SECONDS)
        self.drop()

    def drop(self) -> None:
        """Leaves as if the trainer had died."""
        if self._is_hosted:
            self._rounds.withdraw_all(self.trainer.id)
            with self._driver.input():
                self._member.detach(self.trainer.id)
        if self.trainer.id not in self._member.trainers:
            self._transfer.forget(self.trainer.id)

    @property
    def _is_hosted(self) -> bool:
        hosted = self._member.trainers.get(self.trainer.id)
        return hosted is not None and hosted.info is self.trainer

    def _is_last_one_left(self) -> bool:
        node = self._driver.node
        return node.leadership is None and bool(self._member.trainers[self.trainer.id].end_of_run(node.clock))

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Waits for the leader's answer, for as long as one can come."""
        node = self._driver.node
        await self._driver.updated.until(lambda: not self.is_attached or node.exclusion or condition())
        if node.exclusion:
            raise error_for(node.exclusion)
