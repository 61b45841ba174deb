"""The gRPC service that other peers call."""

from contextlib import suppress

import grpc

from averager.errors import ProtocolError
from averager.exchange.reduction import AttemptOver
from averager.peer.driver import Driver
from averager.peer.pipes import drain, fill
from averager.peer.relay import Relay
from averager.peer.remote_lanes import serve_lane
from averager.peer.rounds import Rounds
from averager.peer.status import StatusDesk
from averager.rpc.dialer import version_trouble
from averager.rpc.server import Context, caller_identity
from averager.rpc.streams import Stream, StreamClosed
from averager.tasks import Tasks
from averager.v1 import peer_pb2 as pb
from averager.v1 import swarm_pb2
from averager.v1.tensor_pb2 import Chunk
from averager.v1.training_pb2 import Parcel, Wish


class PeerService:
    def __init__(self, driver: Driver, rounds: Rounds, relay: Relay, desk: StatusDesk, tasks: Tasks) -> None:
        self._driver = driver
        self._rounds = rounds
        self._relay = relay
        self._desk = desk
        self._tasks = tasks

    async def Greet(self, greeting: swarm_pb2.Greeting, context: Context) -> swarm_pb2.Greeting:
        if version_trouble(greeting):
            greeting = swarm_pb2.Greeting()  # it gets this peer's versions, and draws its own conclusion
        with self._driver.acting() as node:
            answer = node.on_greeting(greeting)
        if answer is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this peer is shutting down")
        return answer

    async def Follow(self, _: object, context: Context) -> None:
        identity = caller_identity(context)
        stream: Stream[swarm_pb2.Order, swarm_pb2.Notice] = Stream(context)
        with suppress(StreamClosed):
            if (first := await stream.receive()) is not None:
                await require_identity(context, identity, first.hello.carrier or first.hello.peer.id)
                await self._driver.serve_follower(stream, first)

    async def Reduce(self, _: object, context: Context) -> None:
        identity = caller_identity(context)
        stream: Stream[Chunk, pb.Upload] = Stream(context)
        try:
            if (first := await stream.receive()) is not None:
                await require_identity(context, identity, first.header.sender)
                reduction = await self._rounds.reduction(first.header.attempt)
                await serve_lane(stream, reduction, first.header.sender, self._tasks)
        except StreamClosed:
            pass
        except AttemptOver:
            await context.abort(grpc.StatusCode.ABORTED, "this attempt is over")
        except ProtocolError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def Take(self, wish: Wish, context: Context) -> None:
        await drain(self._relay.take(wish), Stream(context))

    async def Give(self, _: object, context: Context) -> None:
        stream: Stream[swarm_pb2.Heartbeat, Parcel] = Stream(context)
        with suppress(StreamClosed):
            if (first := await stream.receive()) is not None and (pipe := self._relay.claim(first.ticket)):
                self._tasks.spawn(fill(pipe, stream))
                await pipe.until_closed()

    async def GetStatus(self, request: pb.StatusRequest, context: Context) -> pb.Status:
        return await self._desk.status(forwarded=request.forwarded)


async def require_identity(context: Context, certified: str | None, claimed: str) -> None:
    if not claimed:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the first message must say who is calling")
    if certified not in (None, claimed):
        await context.abort(grpc.StatusCode.PERMISSION_DENIED, "the caller's id is not the one in its certificate")
