"""The gRPC service for trainers in other processes. It gives each of them a local attachment."""

import asyncio
from contextlib import suppress

import grpc

from averager import limits
from averager.compression.chunks import Mean
from averager.compression.staging import Budget, EncodedVector
from averager.compression.vectors import norm_before
from averager.errors import AuthError, NonFiniteChunk, OverLimit, ProtocolError
from averager.identity import invite_of, may_speak_for
from averager.peer.attachment import LocalAttachment
from averager.peer.driver import Driver
from averager.peer.rounds import Outcome, Rounds
from averager.peer.transfer import StateTransfer
from averager.security.gate import Caller
from averager.tasks import Silence
from averager.transport.frames import pack
from averager.transport.receiving import receive_manifest, receive_values
from averager.transport.streams import Stream, StreamClosed
from averager.wire import checks, pb
from averager.wire.greetings import HEARTBEATS_PER_SILENCE
from averager.wire.phases import is_last

SLOWEST_REDIAL_SECONDS = 1.0  # of a trainer that has lost its server
_MEAN_KEPT_SECONDS = 30.0  # at the most


class _LastMeans:
    """Keeps each trainer's last mean of each key until it is acknowledged, in case its download breaks off."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, str], tuple[int, Mean, asyncio.TimerHandle]] = {}

    def keep(self, slot: tuple[str, str], serial: int, mean: Mean) -> None:
        self.take(slot, serial)
        self._kept[slot] = serial, mean, asyncio.get_running_loop().call_later(_MEAN_KEPT_SECONDS, self._kept.pop, slot)

    def take(self, slot: tuple[str, str], serial: int) -> Mean | None:
        """Forgets the mean, and returns it if it answers this serial."""
        if slot not in self._kept:
            return None
        kept_serial, mean, expiry = self._kept.pop(slot)
        expiry.cancel()
        return mean if kept_serial == serial else None

    def forget(self, slot: tuple[str, str], serial: int) -> None:
        if slot in self._kept and self._kept[slot][0] == serial:
            self.take(slot, serial)

    def clear(self) -> None:
        for slot in list(self._kept):
            self.take(slot, 0)


class TrainerService:
    def __init__(self, driver: Driver, rounds: Rounds, transfer: StateTransfer, budget: Budget) -> None:
        self._driver, self._rounds, self._transfer, self._budget = driver, rounds, transfer, budget
        self._attached: dict[str, LocalAttachment] = {}
        self._listeners: set[Silence] = set()
        self._answering: set[asyncio.Future[None]] = set()
        self._last_means = _LastMeans()
        self._reattach_wait: asyncio.Task[None] | None = None
        self._closed = False

    async def close(self, grace_seconds: float) -> None:
        """Lets committed means reach their trainers, which then dial until this peer is back."""
        self._closed = True
        if self._answering:
            await asyncio.wait(self._answering, timeout=grace_seconds)
        for silence in self._listeners:
            silence.stop()
        self._last_means.clear()
        if self._reattach_wait is not None:
            self._reattach_wait.cancel()

    async def Attach(self, stream: Stream, caller: Caller) -> None:
        first, me = await stream.expect(pb.Presence), self._driver.node.peers.me
        caller.require_to_be(first.trainer.id)
        checks.check_attaching_trainer(first.trainer)
        checks.check_ledger(first.ledger)
        if not may_speak_for(me.id, first.trainer.id):
            raise AuthError(f"it runs on the invite for {invite_of(me.id)!r}, and hosts only trainers that do too")
        if len({first.trainer.id, *self._driver.node.member.trainers}) > limits.TRAINERS_A_PEER:
            raise OverLimit(f"it hosts {limits.TRAINERS_A_PEER} trainers already, which is the limit")
        if not self._closed:
            await self._host(stream, first)

    async def Contribute(self, stream: Stream, caller: Caller) -> None:
        offer = (await stream.expect(pb.Submission)).offer
        attachment = self._find(caller, offer.trainer)
        offer.state = pb.OFFER_STATE_READY
        checks.check_offer(offer)
        try:
            outcome = await self._take_part(stream, attachment, offer)
        except NonFiniteChunk:
            await attachment.skip(offer.key, offer.serial)  # the others need not wait
            raise
        if isinstance(outcome, Mean):
            await self._send_mean(stream, outcome)
        elif outcome is not None:
            await stream.send(pb.Answer(refusal=outcome))

    async def Acknowledge(self, stream: Stream, caller: Caller) -> None:
        attachment, key, serial = await self._contribution(stream, caller)
        self._last_means.forget((attachment.trainer.id, key), serial)
        await stream.send(pb.Heartbeat())

    async def Withdraw(self, stream: Stream, caller: Caller) -> None:
        attachment, key, serial = await self._contribution(stream, caller)
        self._last_means.forget((attachment.trainer.id, key), serial)
        await stream.send(await attachment.withdraw(key, serial))

    async def Settle(self, stream: Stream, caller: Caller) -> None:
        attachment, key, serial = await self._contribution(stream, caller)
        await stream.send(pb.Settlement(counted=await attachment.settle(key, serial)))

    async def Skip(self, stream: Stream, caller: Caller) -> None:
        attachment, key, serial = await self._contribution(stream, caller)
        await attachment.skip(key, serial)
        await stream.send(pb.Heartbeat())

    async def Publish(self, stream: Stream, caller: Caller) -> None:
        request = await stream.expect(pb.Publication)
        attachment = self._find(caller, request.trainer)
        checks.check_training(request.training)
        await stream.send(await attachment.publish(request.training, confirm=request.confirm))

    async def Draw(self, stream: Stream, caller: Caller) -> None:
        request = await stream.expect(pb.TrainerClaim)
        attachment = self._find(caller, request.trainer)
        checks.check_claim(request.claim)
        await stream.send(await attachment.claim(request.claim))

    async def NextWish(self, stream: Stream, caller: Caller) -> None:
        attachment = self._find(caller, (await stream.expect(pb.TrainerId)).trainer)
        request, pipe = await attachment.next_request()
        self._transfer.expect(request.ticket, pipe)
        await stream.send(request)

    async def _take_part(self, stream: Stream, attachment: LocalAttachment, offer: pb.Offer) -> Outcome:
        slot, serial = (offer.trainer, offer.key), offer.serial
        is_last_phase = is_last(offer.phase)  # now, because a commit moves the offer on to its next phase
        again = self._last_means.take(slot, serial)
        manifest, _claim, vector = await self._receive(stream, offer)
        if again is not None and is_last_phase:
            outcome: Outcome = again
        else:
            if self._reattach_wait is not None:
                await asyncio.wait([self._reattach_wait])
            outcome = await attachment.contribute(offer, manifest, vector)
        if isinstance(outcome, Mean) and is_last_phase:
            self._last_means.keep(slot, serial, outcome)
        return outcome

    async def _receive(self, stream: Stream, offer: pb.Offer) -> tuple[list[pb.TensorSpec], object, EncodedVector]:
        values = offer.values if offer.weight else 0
        exact_from = min(offer.values - offer.exact_values, values)
        vector = EncodedVector(0, values, offer.wire_dtype, exact_from, self._budget)
        await stream.send(pb.Answer(welcome=pb.Heartbeat()))
        manifest, claim = await receive_manifest(stream, self._budget)
        if not await receive_values(stream, pb.Submission, vector, values):  # a dropped upload looks like a clean end
            raise ProtocolError(f"the upload ended before its {values} values")
        if await stream.receive_bytes() is not None:
            raise ProtocolError(f"the upload goes on after its {values} values")
        if offer.reduction == pb.REDUCTION_CLIPPED:  # a false norm would get this whole peer suspended
            offer.norm = await asyncio.to_thread(norm_before, vector, exact_from)
        return manifest, claim, vector

    async def _host(self, stream: Stream, first: pb.Presence) -> None:
        trainer, node = first.trainer, self._driver.node
        if earlier := self._attached.get(trainer.id):
            earlier.drop()
        if first.ledger and self._reattach_wait is None and not node.ledger.knows(trainer.id):
            # This server has restarted. Offers wait for its other trainers, which may know of a later round.
            self._reattach_wait = self._driver.tasks.spawn(asyncio.sleep(1.5 * SLOWEST_REDIAL_SECONDS))
        node.ledger.merge(first.ledger)
        attachment = self._attached[trainer.id] = LocalAttachment(self._driver, self._rounds, self._transfer, trainer)
        silence = Silence()
        self._listeners.add(silence)
        try:
            self._driver.tasks.spawn(self._exchange_heartbeats(stream, attachment, silence))
            await silence.wait(lambda: node.clock.silence_seconds, HEARTBEATS_PER_SILENCE)
        finally:
            self._listeners.discard(silence)
            attachment.drop()
            if self._attached.get(trainer.id) is attachment:
                del self._attached[trainer.id]

    async def _exchange_heartbeats(self, stream: Stream, attachment: LocalAttachment, silence: Silence) -> None:
        with suppress(StreamClosed, ProtocolError):
            while attachment.is_attached:
                await stream.send(self._describe(attachment))
                presence = await stream.expect(pb.Presence)
                checks.check_activity(presence.trainer.activity)
                silence.heard()
                attachment.trainer.activity.CopyFrom(presence.trainer.activity)
                await attachment.pause(presence.trainer.paused)
                if presence.trainer.leaving:
                    await attachment.close()
        silence.stop()

    def _describe(self, attachment: LocalAttachment) -> pb.Attached:
        return pb.Attached(
            trainer=attachment.trainer,
            address=attachment.address,
            waiting=[pb.Waiting(key=key, reason=reason) for key, reason in attachment.reasons().items()],
            silence_seconds=self._driver.node.clock.silence_seconds,
        )

    async def _contribution(self, stream: Stream, caller: Caller) -> tuple[LocalAttachment, str, int]:
        request = await stream.expect(pb.ContributionId)
        attachment = self._find(caller, request.trainer)
        checks.check_key(request.key)
        return attachment, request.key, request.serial

    def _find(self, caller: Caller, trainer: str) -> LocalAttachment:
        caller.require_to_be(trainer)
        if trainer not in self._attached:
            raise StreamClosed(grpc.StatusCode.FAILED_PRECONDITION, "this trainer is not attached")
        return self._attached[trainer]

    async def _send_mean(self, stream: Stream, mean: Mean) -> None:
        sent = asyncio.get_running_loop().create_future()
        self._answering.add(sent)
        try:
            await stream.send(pb.Answer(committed=mean.plan))
            for chunk in mean.chunks:
                await stream.send(pack(pb.Answer(), chunk))
        finally:
            self._answering.discard(sent)
            sent.set_result(None)
