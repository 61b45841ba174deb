"""The attachment to a peer in another process, with the methods of `LocalAttachment`. It outlives restarts.

- A contribution that is sent again keeps its serial, so it counts at most once.
- A withdrawn contribution is never sent again, and its upload is never completed.
- The peer has an optimizer's latest advertisement before it gets its step.
"""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import grpc
from google.protobuf.message import Message

from averager.compression.chunks import Encoded, Mean
from averager.compression.staging import Budget, EncodedVector
from averager.compression.vectors import Source, read_chunk
from averager.errors import NonFiniteChunk, NonFiniteError, PeerError, ProtocolError
from averager.peer.rounds import Outcome
from averager.tasks import Spawn
from averager.transport.frames import pack
from averager.transport.pipes import Pipe, pull, push
from averager.transport.receiving import receive_values
from averager.transport.streams import CRASHED, Call, StreamClosed, ask_status, unary
from averager.wire import pb
from averager.wire.checks import M, check_plan
from averager.wire.cursors import set_claim, settled
from averager.wire.features import ACKNOWLEDGE, LEASES, WAITING_ALONE, lack_of, needed_by
from averager.wire.history import advance_training
from averager.wire.manifests import paginate
from averager.wire.phases import is_last
from averager.wire.vector import LARGEST_CHUNK, chunk_ranges, dtype_at
from averager_client._link.connection import ServerConnection, Session

_PROMPT_SECONDS = 1.0  # for questions that hold up a call which has failed already


@dataclass
class _Submission:
    offer: pb.Offer
    call: Call | None = None
    bytes_sent: int = 0
    was_uploaded: bool = False
    withdrawn: bool = False


class RemoteAttachment:
    def __init__(self, connection: ServerConnection, spawn: Spawn) -> None:
        self._connection, self._spawn, self.trainer = connection, spawn, connection.trainer
        self._submissions: dict[str, _Submission] = {}
        self._published_serial = 0  # of the last advertisement that the peer is known to have

    @property
    def address(self) -> str:
        return self._connection.join_address

    async def contribute(self, offer: pb.Offer, manifest: Sequence[pb.TensorSpec], source: Source) -> Outcome:
        offer.trainer = self.trainer.id
        submission = self._submissions[offer.key] = _Submission(offer)
        try:
            while session := await self._connection.session(unless=lambda: submission.withdrawn):
                if reason := lack_of(needed_by(offer), self._connection.peer):
                    raise PeerError(reason)
                if offer.HasField("step") and self._published_serial < self.trainer.training.serial:
                    await self._publish_once(session, self.trainer.training, confirm=False)
                    continue
                try:
                    return await self._submit(session, submission, manifest, source)
                except StreamClosed as error:
                    if error.code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED, CRASHED):
                        raise PeerError(f"The peer refused this contribution: {error}.") from None
                    if not submission.withdrawn:
                        offer.failures += 1
                        session.end()
            return None
        finally:
            if self._submissions.get(offer.key) is submission:
                del self._submissions[offer.key]

    async def withdraw(self, key: str, serial: int) -> pb.Withdrawal:
        submission = self._submissions.get(key)
        sent = bool(submission and submission.was_uploaded and is_last(submission.offer.phase))
        withdrawal = pb.Withdrawal(reason=await self.reason(key), maybe_counted=sent)
        if submission:
            submission.withdrawn = True
        if session := self._connection.current:
            try:
                answer = await self._ask_promptly(session, "Withdraw", key, serial, pb.Withdrawal)
            except StreamClosed:
                session.end()  # which withdraws it just as well
            else:
                # A peer that has restarted does not know what it was sent before.
                earlier = bool(submission and sent and submission.offer.failures)
                withdrawal = pb.Withdrawal(reason=answer.reason, maybe_counted=answer.maybe_counted or earlier)
        if submission and submission.call:
            submission.call.cancel()
        self._connection.changed.notify()
        return withdrawal

    async def settle(self, key: str, serial: int) -> bool:
        while session := await self._connection.session():
            if settlement := await _ask_once(session, "Settle", self._name(key, serial), pb.Settlement):
                return settlement.counted
        return False

    async def skip(self, key: str, serial: int) -> None:
        if session := self._connection.current:
            await self._tell(session, "Skip", key, serial)

    async def pause(self, paused: bool) -> None:
        self._connection.pause(paused)

    async def reason(self, key: str) -> str:
        return self._connection.trouble or self._connection.reasons.get(key) or "exchanging tensors with the peer"

    async def status(self) -> pb.Status:
        if session := self._connection.current:
            with suppress(StreamClosed):
                return await ask_status(session.control, session.silence_seconds)
        return pb.Status(troubles=[self._connection.trouble or "the peer does not answer"])

    async def publish(self, training: pb.Training, *, confirm: bool) -> pb.HeadStatus:
        self.trainer.training.CopyFrom(training)  # for the next session
        if not (confirm or self._connection.current):
            return pb.HeadStatus()
        while session := await self._connection.session():
            status = await self._publish_once(session, training, confirm=confirm)
            if status and (status.serial >= training.serial or not confirm):
                return status
            session.end()  # a peer that has dropped this trainer answers with an empty status
        return pb.HeadStatus()

    async def claim(self, claim: pb.Claim) -> pb.Lease:
        request = pb.TrainerClaim(trainer=self.trainer.id, claim=claim)
        while (session := await self._connection.session()) and LEASES in self._connection.peer.features:
            if lease := await _ask_once(session, "Draw", request, pb.Lease):
                if lease.length:
                    set_claim(self.trainer, settled(claim, lease))  # for the next session
                return lease
        return pb.Lease()

    async def take(self, request: pb.StateRequest) -> Pipe:
        return self._connection.transfer(functools.partial(pull, request))

    async def next_request(self) -> tuple[pb.StateRequest, Pipe]:
        """Outlasts any failure to attach, which is for the training loop's calls to raise."""
        me = pb.TrainerId(trainer=self.trainer.id)
        while True:
            if (session := self._connection.current) is None:
                await self._connection.changed.wait()
            elif request := await _ask_once(session, "NextWish", me, pb.StateRequest):
                return request, self._connection.transfer(functools.partial(push, request.ticket))

    async def close(self, *, clean: bool = True) -> None:
        for submission in self._submissions.values():
            submission.withdrawn = True
        await self._connection.leave(clean=clean)

    async def _publish_once(self, session: Session, training: pb.Training, *, confirm: bool) -> pb.HeadStatus | None:
        if training.waits_when_alone and (reason := lack_of({WAITING_ALONE}, self._connection.peer)):
            raise PeerError(reason)
        publication = pb.Publication(trainer=self.trainer.id, training=training, confirm=confirm)
        if status := await _ask_once(session, "Publish", publication, pb.HeadStatus):
            self._published_serial = publication.training.serial
        return status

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
        if is_last(first.committed.phase) or not first.committed.was_forecast:  # else it came before its verdict
            self._connection.ledger.record(first.committed)
        if first.committed.HasField("step"):
            advance_training(self.trainer.training, first.committed)
        if is_last(first.committed.phase) and ACKNOWLEDGE in self._connection.peer.features:
            self._spawn(self._tell(session, "Acknowledge", submission.offer.key, submission.offer.serial))
        return Mean(first.committed, chunks, submission.bytes_sent)

    async def _tell(self, session: Session, method: str, key: str, serial: int) -> None:
        """For what the peer can do without."""
        with suppress(StreamClosed):
            await self._ask_promptly(session, method, key, serial, pb.Heartbeat)

    async def _ask_promptly(self, session: Session, method: str, key: str, serial: int, kind: type[M]) -> M:
        return await unary(session.control, f"TrainerService/{method}", self._name(key, serial), kind, _PROMPT_SECONDS)

    def _name(self, key: str, serial: int) -> pb.ContributionId:
        return pb.ContributionId(trainer=self.trainer.id, key=key, serial=serial)


async def _ask_once(session: Session, method: str, request: Message, kind: type[M]) -> M | None:
    """None if the call broke off, which ends the session."""
    try:
        return await unary(session.control, f"TrainerService/{method}", request, kind)
    except StreamClosed as error:
        if error.code == CRASHED:
            raise PeerError(f"The peer could not answer: {error}.") from None
        session.end()
        return None


async def _upload(call: Call, submission: _Submission, manifest: Sequence[pb.TensorSpec], source: Source) -> None:
    offer = submission.offer
    for page in paginate(offer.digest, manifest):
        await call.send(pb.Submission(manifest=page))
    exact_from = offer.values - offer.exact_values
    for start, stop in chunk_ranges(0, offer.values if offer.weight else 0, LARGEST_CHUNK, exact_from):
        chunk = _encode(source, start, stop, dtype_at(start, exact_from, offer.wire_dtype))
        await call.send(pack(pb.Submission(), chunk))
        submission.bytes_sent += chunk.size_bytes
    if submission.withdrawn:
        call.cancel()  # the peer would take a whole upload for a new offer
    else:
        submission.was_uploaded = True
        await call.finish_sending()


def _encode(source: Source, start: int, stop: int, dtype: pb.WireDtype) -> Encoded:
    try:  # The peer checks too, but its refusal could be lost during the upload, which would then repeat for ever.
        return read_chunk(source, start, stop, dtype).require_finite()
    except NonFiniteChunk as error:
        raise NonFiniteError(f"The tensors have changed during the call: {error}.") from None


async def _download(call: Call, offer: pb.Offer, plan: pb.Plan) -> list[Encoded]:
    check_plan(plan)
    if all(contribution.trainer != offer.trainer for contribution in plan.contributions):
        raise ProtocolError("The peer answered with a round that this trainer had no part in.")
    mean = EncodedVector(0, offer.values, plan.result_dtype, offer.values - offer.exact_values, Budget())
    if not await receive_values(call, pb.Answer, mean, offer.values):
        raise _ended_early()
    return mean.chunks()


async def _receive(call: Call) -> pb.Answer:
    if (answer := await call.receive(pb.Answer)) is None:
        raise _ended_early()
    return answer


def _ended_early() -> StreamClosed:
    return StreamClosed(grpc.StatusCode.UNAVAILABLE, "the peer ended the call")
