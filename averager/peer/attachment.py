"""The one interface between a trainer and its peer, and its in-process implementation."""

from collections.abc import Callable, Sequence
from typing import Protocol

from averager import errors, limits
from averager.compression.vectors import Source
from averager.peer.driver import Driver
from averager.peer.rounds import Mean, Rounds
from averager.peer.status import StatusDesk
from averager.peer.transfer.pipes import Pipe
from averager.peer.transfer.router import Relay
from averager.swarm.state.peers import is_dialable
from averager.wire import pb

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


class Attachment(Protocol):
    """A trainer's place at a peer. It has at most one contribution under way for each key."""

    @property
    def trainer(self) -> pb.Trainer:
        """With the name that the leader gave it."""

    @property
    def address(self) -> str:
        """Where others can join. Empty when the peer is outbound-only."""

    async def contribute(
        self, offer: pb.Offer, manifest: Sequence[pb.TensorSpec], source: Source
    ) -> Mean | pb.Refusal | None:
        """Takes part in one phase of a round. Returns None once the offer is withdrawn."""

    async def withdraw(self, key: str, serial: int) -> pb.Withdrawal:
        """Ends `contribute` promptly. It is also due when a trainer gives up between two phases."""

    async def settle(self, key: str, serial: int) -> bool:
        """Whether a withdrawn contribution was counted, once that is decided."""

    async def skip(self, key: str, serial: int) -> None:
        """Tells the next round not to wait for this trainer."""

    async def pause(self, paused: bool) -> None: ...

    async def reason(self, key: str) -> str:
        """What the offer on a key waits for."""

    async def status(self) -> pb.Status: ...

    async def publish(self, training: pb.Training, *, confirm: bool) -> pb.HeadStatus:
        """Returns the leader's tally: of this very advertisement with `confirm`, else the last, or an empty one."""

    async def take(self, wish: pb.StateRequest) -> Pipe:
        """A donor's answer."""

    async def next_wish(self) -> tuple[pb.StateRequest, Pipe]:
        """Another trainer's wish, and where the answer goes."""

    async def close(self, *, clean: bool = True) -> None:
        """Leaves the run. Only clean departures can end it for the others."""


class LocalAttachment:
    def __init__(self, driver: Driver, rounds: Rounds, relay: Relay, desk: StatusDesk, trainer: pb.Trainer) -> None:
        self._driver = driver
        self._rounds = rounds
        self._relay = relay
        self._desk = desk
        self._member = driver.node.member
        self._withdrawn: dict[str, int] = {}  # the last serial of each key
        self.trainer = trainer
        with driver.acting():
            self._member.attach(trainer)

    @property
    def address(self) -> str:
        me = self._driver.node.view.me
        return me.address if is_dialable(me) else ""

    @property
    def is_attached(self) -> bool:
        return self._member.trainers.get(self.trainer.id) is self.trainer and not self.trainer.leaving

    async def contribute(
        self, offer: pb.Offer, manifest: Sequence[pb.TensorSpec], source: Source
    ) -> Mean | pb.Refusal | None:
        # A remote trainer's withdrawal can overtake its upload, and has then been told that nothing will count.
        if not self.is_attached or offer.serial <= self._withdrawn.get(offer.key, -1):
            return None
        offer.trainer = self.trainer.id
        return await self._rounds.contribute(offer, manifest, source)

    async def withdraw(self, key: str, serial: int) -> pb.Withdrawal:
        self._withdrawn.pop(key, None)
        self._withdrawn[key] = serial
        if len(self._withdrawn) > limits.OFFERS_A_PEER:
            del self._withdrawn[next(iter(self._withdrawn))]
        withdrawal = pb.Withdrawal(
            reason=await self.reason(key),
            maybe_counted=self._member.maybe_counted(self.trainer.id, key, serial),
        )
        if self._member.serial_offered(self.trainer.id, key) == serial:
            self._rounds.withdraw(self.trainer.id, key)
        return withdrawal

    async def settle(self, key: str, serial: int) -> bool:
        await self._until(lambda: not self._member.is_unsettled(self.trainer.id, key))
        return self._driver.node.view.ledger.has_counted(self.trainer.id, key, serial)

    async def skip(self, key: str, serial: int) -> None:
        if self.is_attached:
            with self._driver.acting():
                self._member.offer(
                    pb.Offer(trainer=self.trainer.id, key=key, serial=serial, state=pb.OFFER_STATE_SKIPPING)
                )

    async def pause(self, paused: bool) -> None:
        if self.is_attached and paused != self.trainer.paused:
            with self._driver.acting():
                self._member.pause(self.trainer.id, paused)

    async def reason(self, key: str) -> str:
        return self.reasons().get(key) or "; ".join(self._driver.node.troubles()) or "waiting for the leader"

    def reasons(self) -> dict[str, str]:
        return self._driver.node.reasons(self.trainer.id)

    async def status(self) -> pb.Status:
        return await self._desk.status()

    async def publish(self, training: pb.Training, *, confirm: bool) -> pb.HeadStatus:
        def tally() -> pb.HeadStatus:
            return (self.is_attached and self._member.tally(self.trainer.id)) or pb.HeadStatus()

        if self.is_attached:
            with self._driver.acting():
                self._member.publish(self.trainer.id, training)
        if confirm:
            await self._until(lambda: tally().serial >= training.serial)
        return tally()

    async def take(self, wish: pb.StateRequest) -> Pipe:
        return self._relay.take(wish)

    async def next_wish(self) -> tuple[pb.StateRequest, Pipe]:
        return await self._relay.next_wish(self.trainer.id)

    async def close(self, *, clean: bool = True) -> None:
        """Lingers until a leader has taken note, so that the others can tell a run's end from a crash."""
        if not clean:
            self.drop()
        if not self.is_attached:
            return
        self._rounds.withdraw_all(self.trainer.id)
        with self._driver.acting() as node:
            self._member.depart(self.trainer.id)
        await self._driver.until(
            lambda: self.trainer.id not in self._member.trainers or node.is_stranded, LINGER_SECONDS
        )
        self.drop()

    def drop(self) -> None:
        """Leaves as if the trainer had died."""
        if self._member.trainers.get(self.trainer.id) is self.trainer:
            self._rounds.withdraw_all(self.trainer.id)
            with self._driver.acting():
                self._member.detach(self.trainer.id)
        if self.trainer.id not in self._member.trainers:
            self._relay.forget(self.trainer.id)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Waits for the leader's word, for as long as any can come."""
        node = self._driver.node
        await self._driver.until(lambda: not self.is_attached or node.banishment is not None or condition())
        if node.banishment:
            raise error_for(node.banishment)
