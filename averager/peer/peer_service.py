"""The gRPC service that other peers call."""

import grpc

from averager.exchange.reducer import AttemptOver
from averager.peer.driver import Driver
from averager.peer.remote_lanes import serve_lane
from averager.peer.rounds import Rounds
from averager.peer.status import StatusDesk
from averager.peer.transfer.pipes import drain, fill
from averager.peer.transfer.router import Relay
from averager.security.gate import Caller
from averager.tasks import Tasks
from averager.transport.dialer import bare_greeting, version_trouble
from averager.transport.streams import Stream, StreamClosed
from averager.wire import pb
from averager.wire.checks import check_wish


class PeerService:
    def __init__(self, driver: Driver, rounds: Rounds, relay: Relay, desk: StatusDesk, tasks: Tasks) -> None:
        self._driver = driver
        self._rounds = rounds
        self._relay = relay
        self._desk = desk
        self._tasks = tasks

    async def Greet(self, stream: Stream, caller: Caller) -> None:
        greeting, answer = await stream.expect(pb.Greeting), bare_greeting()
        if caller.revocation:
            answer.revocations.append(caller.revocation)
            return await stream.send(answer)
        if version_trouble(greeting):
            greeting = pb.Greeting()  # it gets this peer's versions, and draws its own conclusion
        if greeting.HasField("peer"):
            caller.require_to_be(greeting.peer.id)
        with self._driver.hearing() as node:
            whole_answer = node.on_greeting(greeting)
        if whole_answer is None:
            raise StreamClosed(grpc.StatusCode.UNAVAILABLE, "this peer is shutting down")
        return await stream.send(whole_answer)

    async def Follow(self, stream: Stream, caller: Caller) -> None:
        first = await stream.expect(pb.Notice)
        caller.require_to_be(first.hello.carrier or first.hello.peer.id)
        await self._driver.serve_follower(stream, first)

    async def Reduce(self, stream: Stream, caller: Caller) -> None:
        header = (await stream.expect(pb.Upload)).header
        caller.require_to_be(header.sender)
        try:
            await serve_lane(stream, await self._rounds.reduction(header.attempt), header.sender, self._tasks)
        except AttemptOver:
            raise StreamClosed(grpc.StatusCode.ABORTED, "this attempt is over") from None

    async def Take(self, stream: Stream, caller: Caller) -> None:
        check_wish(wish := await stream.expect(pb.StateRequest))
        await drain(self._relay.take(wish), stream)

    async def Give(self, stream: Stream, caller: Caller) -> None:
        if pipe := self._relay.claim((await stream.expect(pb.StateChunk)).ticket):
            self._tasks.spawn(fill(pipe, stream))
            await pipe.until_closed()

    async def GetStatus(self, stream: Stream, caller: Caller) -> None:
        request = await stream.expect(pb.StatusRequest)
        await stream.send(await self._desk.status(forwarded=request.forwarded))
