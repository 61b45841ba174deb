"""The attachment to a peer in another process. It outlives that peer's restarts."""

from collections.abc import Sequence
from contextlib import suppress

import grpc
from google.protobuf.message import Message

from averager.compression.chunks import Encoded
from averager.compression.staging import Budget, EncodedVector
from averager.compression.vectors import Source
from averager.errors import NonFiniteChunk, NonFiniteError, PeerError, ProtocolError, TensorError
from averager.peer.rounds import Mean
from averager.peer.transfer.pipes import Pipe
from averager.swarm.planning.heads import advance
from averager.transport.frames import pack
from averager.transport.receiving import receive_values
from averager.transport.streams import Call, M, StreamClosed, unary
from averager.wire import pb
from averager.wire.checks import check_plan
from averager.wire.manifests import paginate
from averager.wire.vector import LARGEST_CHUNK, chunk_ranges
from averager_client._link.presence import Presence, Session

_PROMPT_SECONDS = 1.0  # for questions whose answer a caller that has timed out is waiting for


class _Submission:
    def __init__(self, offer: pb.Offer) -> None:
        self.offer = offer
        self.call: Call | None = None
        self.bytes_sent = 0
        self.uploads = 0  # whole ones
        self.withdrawn = False


class RemoteAttachment:
    def __init__(self, presence: Presence) -> None:
        self._presence = presence
        self._submissions: dict[str, _Submission] = {}

    @property
    def trainer(self) -> pb.Trainer:
        return self._presence.trainer

    @property
    def address(self) -> str:
        return self._presence.join_address

    async def contribute(
        self, offer: pb.Offer, manifest: Sequence[pb.TensorSpec], source: Source
    ) -> Mean | pb.Refusal | None:
        offer.trainer = self.trainer.id
        submission = self._submissions[offer.key] = _Submission(offer)
        try:
            while session := await self._presence.session(unless=lambda: submission.withdrawn):
                try:
                    return await self._submit(session, submission, manifest, source)
                except StreamClosed as error:
                    if error.code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED):
                        raise PeerError(f"The peer refused this contribution: {error}.") from None
                    if not submission.withdrawn:
                        offer.failures += 1
                        session.end()  # the same serial goes again, so it still counts at most once
            return None
        finally:
            if self._submissions.get(offer.key) is submission:
                del self._submissions[offer.key]

    async def withdraw(self, key: str, serial: int) -> pb.Withdrawal:
        submission = self._submissions.get(key)
        sent = submission.uploads if submission and submission.offer.phase != pb.PHASE_P else 0
        withdrawal = pb.Withdrawal(reason=await self.reason(key), maybe_counted=sent > 0)
        if submission:
            submission.withdrawn = True
        if session := self._presence.current:
            try:
                answer = await unary(
                    session.control, "TrainerService/Withdraw", self._name(key, serial), pb.Withdrawal, _PROMPT_SECONDS
                )
            except StreamClosed:
                session.end()  # which withdraws it just as well
            else:
                # The peer cannot speak for what went to it before it restarted.
                earlier = bool(submission and sent and submission.offer.failures)
                withdrawal = pb.Withdrawal(reason=answer.reason, maybe_counted=answer.maybe_counted or earlier)
        if submission and submission.call:
            submission.call.cancel()
        self._presence.changed.notify()
        return withdrawal

    async def settle(self, key: str, serial: int) -> bool:
        settlement = await self._ask("Settle", self._name(key, serial), pb.Settlement)
        return settlement is not None and settlement.counted

    async def skip(self, key: str, serial: int) -> None:
        if session := self._presence.current:
            with suppress(StreamClosed):
                await unary(
                    session.control,
                    "TrainerService/Skip",
                    self._name(key, serial),
                    pb.Heartbeat,
                    _PROMPT_SECONDS,
                )

    async def pause(self, paused: bool) -> None:
        self._presence.pause(paused)

    async def reason(self, key: str) -> str:
        return self._presence.trouble or self._presence.reasons.get(key) or "exchanging tensors with the peer"

    async def status(self) -> pb.Status:
        if session := self._presence.current:
            with suppress(StreamClosed):
                request, seconds = pb.StatusRequest(), session.silence_seconds
                return await unary(session.control, "PeerService/GetStatus", request, pb.Status, seconds)
        return pb.Status(troubles=[self._presence.trouble or "the peer does not answer"])

    async def publish(self, training: pb.Training, *, confirm: bool) -> pb.HeadStatus:
        self.trainer.training.CopyFrom(training)  # for the next session
        if not (confirm or self._presence.current):
            return pb.HeadStatus()
        publication = pb.Publication(trainer=self.trainer.id, training=training, confirm=confirm)
        return await self._ask("Publish", publication, pb.HeadStatus) or pb.HeadStatus()

    async def take(self, wish: pb.StateRequest) -> Pipe:
        return self._presence.pull(wish)

    async def next_wish(self) -> tuple[pb.StateRequest, Pipe]:
        wish = await self._ask("NextWish", pb.TrainerId(trainer=self.trainer.id), pb.StateRequest)
        if wish is None:
            raise PeerError("The trainer has left.")
        return wish, self._presence.push(wish.ticket)

    async def close(self, *, clean: bool = True) -> None:
        for submission in self._submissions.values():
            submission.withdrawn = True
        await self._presence.leave(clean=clean)

    async def _submit(
        self, session: Session, submission: _Submission, manifest: Sequence[pb.TensorSpec], source: Source
    ) -> Mean | pb.Refusal:
        call = submission.call = Call(session.bulk, "TrainerService/Contribute")
        try:
            with suppress(StreamClosed):  # reading tells why
                await call.send(pb.Submission(offer=submission.offer))
            await _receive(call)  # its welcome
            with suppress(StreamClosed):
                await _upload(call, submission, manifest, source)
            first = await _receive(call)
            if first.HasField("refusal"):
                return first.refusal
            chunks = await _download(call, submission.offer, first.committed)
        finally:
            call.cancel()
        self._presence.ledger.record(first.committed)
        if first.committed.HasField("step"):
            advance(self.trainer.training, first.committed)
        return Mean(first.committed, chunks, submission.bytes_sent)

    async def _ask(self, method: str, request: Message, kind: type[M]) -> M | None:
        """Asks again in each new session until there is an answer. None once the trainer has left."""
        while session := await self._presence.session():
            try:
                return await unary(session.control, f"TrainerService/{method}", request, kind)
            except StreamClosed:
                session.end()
        return None

    def _name(self, key: str, serial: int) -> pb.ContributionId:
        return pb.ContributionId(trainer=self.trainer.id, key=key, serial=serial)


async def _upload(call: Call, submission: _Submission, manifest: Sequence[pb.TensorSpec], source: Source) -> None:
    offer = submission.offer
    for page in paginate(offer.digest, manifest):
        await call.send(pb.Submission(manifest=page))
    exact_from = offer.values - offer.exact_values
    for start, stop in chunk_ranges(0, offer.values if offer.weight else 0, LARGEST_CHUNK, exact_from):
        chunk = _encode(source, start, stop, pb.DTYPE_FLOAT32 if start >= exact_from else offer.wire_dtype)
        await call.send(pack(pb.Submission(), chunk))
        submission.bytes_sent += chunk.size_bytes
    if submission.withdrawn:
        call.cancel()  # a whole upload would be an offer, after its withdrawal
    else:
        submission.uploads += 1
        await call.finish_sending()


def _encode(source: Source, start: int, stop: int, dtype: pb.WireDtype) -> Encoded:
    try:
        chunk = source.encode(start, stop, dtype)
        chunk.require_finite()  # the peer's refusal could be lost in the upload, which would then go for ever
    except NonFiniteChunk as error:
        raise NonFiniteError(f"The tensors have changed during the call: {error}.") from None
    except (RuntimeError, MemoryError) as error:  # how torch reports a device's trouble
        raise TensorError(f"The tensors could not be read: {error}") from error
    return chunk


async def _download(call: Call, offer: pb.Offer, plan: pb.Plan) -> list[Encoded]:
    check_plan(plan)
    if all(contribution.trainer != offer.trainer for contribution in plan.contributions):
        raise ProtocolError("The peer answered with a round that this trainer had no part in.")
    mean = EncodedVector(0, offer.values, plan.result_dtype, offer.values - offer.exact_values, Budget())
    if not await receive_values(call, pb.Answer, mean, offer.values):
        raise _ended_early()
    return list(mean.chunks())


async def _receive(call: Call) -> pb.Answer:
    if (answer := await call.receive(pb.Answer)) is None:
        raise _ended_early()
    return answer


def _ended_early() -> StreamClosed:
    return StreamClosed(grpc.StatusCode.UNAVAILABLE, "the peer ended the call")
