"""The gRPC service for trainers in other processes. It gives each of them a local attachment."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import grpc

from averager.compression.codecs import Encoded
from averager.compression.vectors import ChunkVector
from averager.errors import ProtocolError
from averager.peer.attachment import LocalAttachment
from averager.peer.driver import Driver
from averager.peer.peer_service import require_identity
from averager.peer.relay import Relay
from averager.peer.rounds import Mean
from averager.rpc.server import Context, caller_identity
from averager.rpc.streams import Stream, StreamClosed
from averager.swarm.view import HEARTBEATS_PER_SILENCE
from averager.tasks import Silence, Tasks
from averager.v1 import swarm_pb2
from averager.v1 import trainer_pb2 as pb
from averager.v1.tensor_pb2 import TensorSpec
from averager.v1.training_pb2 import Tally, Wish

SLOWEST_REDIAL_SECONDS = 1.0  # of a trainer that has lost its server
_MEAN_KEPT_SECONDS = 30.0


class _LastMeans:
    """Each trainer's last mean of each key, for a while: its download may break off."""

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

    def clear(self) -> None:
        for slot in list(self._kept):
            self.take(slot, 0)


class TrainerService:
    def __init__(
        self, driver: Driver, relay: Relay, attach: Callable[[swarm_pb2.Trainer], LocalAttachment], tasks: Tasks
    ) -> None:
        self._driver = driver
        self._relay = relay
        self._attach = attach
        self._tasks = tasks
        self._attached: dict[str, LocalAttachment] = {}
        self._listeners: set[Silence] = set()
        self._answering: set[asyncio.Future[None]] = set()
        self._last_means = _LastMeans()
        self._regrouping: asyncio.Task[None] | None = None
        self._closed = False

    async def close(self, grace_seconds: float) -> None:
        """Lets committed means reach their trainers, which then look for this peer's next start."""
        self._closed = True
        if self._answering:
            await asyncio.wait(self._answering, timeout=grace_seconds)
        for silence in self._listeners:
            silence.stop()
        self._last_means.clear()
        if self._regrouping is not None:
            self._regrouping.cancel()

    async def Attach(self, _: object, context: Context) -> None:
        identity = caller_identity(context)
        stream: Stream[pb.Attached, pb.Presence] = Stream(context)
        with suppress(StreamClosed):
            if (first := await stream.receive()) is not None and not self._closed:
                await require_identity(context, identity, first.trainer.id)
                await self._host(stream, first)

    async def Contribute(self, _: object, context: Context) -> None:
        identity = caller_identity(context)
        stream: Stream[pb.Answer, pb.Submission] = Stream(context)
        try:
            if (first := await stream.receive()) is None:
                return
            attachment = await self._find(context, identity, first.offer.trainer)
            outcome = await self._take_part(stream, attachment, first.offer)
            if isinstance(outcome, Mean):
                await self._send_mean(stream, outcome)
            elif outcome is not None:
                await stream.send(pb.Answer(refusal=outcome))
        except StreamClosed:
            pass
        except ProtocolError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def Withdraw(self, request: pb.ContributionId, context: Context) -> pb.Withdrawal:
        attachment = await self._find(context, caller_identity(context), request.trainer)
        return await attachment.withdraw(request.key, request.serial)

    async def Settle(self, request: pb.ContributionId, context: Context) -> pb.Settlement:
        attachment = await self._find(context, caller_identity(context), request.trainer)
        return pb.Settlement(counted=await attachment.settle(request.key, request.serial))

    async def Skip(self, request: pb.ContributionId, context: Context) -> swarm_pb2.Heartbeat:
        attachment = await self._find(context, caller_identity(context), request.trainer)
        await attachment.skip(request.key, request.serial)
        return swarm_pb2.Heartbeat()

    async def Publish(self, request: pb.Publication, context: Context) -> Tally:
        attachment = await self._find(context, caller_identity(context), request.trainer)
        return await attachment.publish(request.training, confirm=request.confirm)

    async def NextWish(self, request: pb.ContributionId, context: Context) -> Wish:
        attachment = await self._find(context, caller_identity(context), request.trainer)
        wish, pipe = await attachment.next_wish()
        self._relay.expect(wish.ticket, pipe)
        return wish

    async def _take_part(
        self, stream: Stream[pb.Answer, pb.Submission], attachment: LocalAttachment, offer: swarm_pb2.Offer
    ) -> Mean | swarm_pb2.Refusal | None:
        slot, serial, is_last = (offer.trainer, offer.key), offer.serial, offer.phase != swarm_pb2.PHASE_P
        again = self._last_means.take(slot, serial)
        manifest, chunks = await _receive_vector(stream, offer)
        if again is not None and is_last:
            outcome: Mean | swarm_pb2.Refusal | None = again
        else:
            if self._regrouping is not None:
                await asyncio.wait([self._regrouping])
            outcome = await attachment.contribute(offer, manifest, ChunkVector(chunks))
        if isinstance(outcome, Mean) and is_last:
            self._last_means.keep(slot, serial, outcome)
        return outcome

    async def _host(self, stream: Stream[pb.Attached, pb.Presence], first: pb.Presence) -> None:
        trainer, view = first.trainer, self._driver.node.view
        if earlier := self._attached.get(trainer.id):
            earlier.drop()
        if first.ledger and self._regrouping is None and not view.ledger.knows(trainer.id):
            # It has outlived this server's last start. Others have too, and may know of a later round.
            self._regrouping = self._tasks.spawn(asyncio.sleep(1.5 * SLOWEST_REDIAL_SECONDS))
        view.ledger.merge(first.ledger)
        attachment = self._attached[trainer.id] = self._attach(trainer)
        silence = Silence()
        self._listeners.add(silence)
        try:
            self._tasks.spawn(self._converse(stream, attachment, silence))
            await silence.wait(lambda: view.silence_seconds, HEARTBEATS_PER_SILENCE)
        finally:
            self._listeners.discard(silence)
            attachment.drop()
            if self._attached.get(trainer.id) is attachment:
                del self._attached[trainer.id]

    async def _converse(
        self, stream: Stream[pb.Attached, pb.Presence], attachment: LocalAttachment, silence: Silence
    ) -> None:
        with suppress(StreamClosed):
            while attachment.is_attached:
                await stream.send(self._describe(attachment))
                if (presence := await stream.receive()) is None:
                    break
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
            waiting=[swarm_pb2.Waiting(key=key, reason=reason) for key, reason in attachment.reasons().items()],
            silence_seconds=self._driver.node.view.silence_seconds,
        )

    async def _find(self, context: Context, identity: str | None, trainer: str) -> LocalAttachment:
        await require_identity(context, identity, trainer)
        if trainer not in self._attached:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this trainer is not attached")
        return self._attached[trainer]

    async def _send_mean(self, stream: Stream[pb.Answer, pb.Submission], mean: Mean) -> None:
        sent = asyncio.get_running_loop().create_future()
        self._answering.add(sent)
        try:
            await stream.send(pb.Answer(committed=mean.plan))
            for chunk in mean.chunks:
                answer = pb.Answer()
                chunk.fill(answer.chunk)
                await stream.send(answer)
        finally:
            self._answering.discard(sent)
            sent.set_result(None)


async def _receive_vector(
    stream: Stream[pb.Answer, pb.Submission], offer: swarm_pb2.Offer
) -> tuple[list[TensorSpec], list[Encoded]]:
    manifest: list[TensorSpec] = []
    chunks: list[Encoded] = []
    received = 0
    while (submission := await stream.receive()) is not None:
        if submission.HasField("manifest"):
            manifest += submission.manifest.tensors
            continue
        chunk = Encoded.from_message(submission.chunk)
        if chunk.offset != received or chunk.stop > offer.values:
            raise ProtocolError(f"expected values from {received} on, found {chunk.offset} to {chunk.stop}")
        chunks.append(chunk)
        received = chunk.stop
    if received != (offer.values if offer.weight else 0):  # a dropped upload looks like a clean end
        raise ProtocolError(f"the upload ended after {received} of {offer.values} values")
    return manifest, chunks
