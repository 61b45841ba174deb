"""Both ends of a lane between two peers, over gRPC."""

import asyncio
from collections.abc import Sequence

import grpc

from averager.compression.chunks import Encoded
from averager.errors import ProtocolError
from averager.exchange.lanes import Lane, LaneBroken, SendingStopped, UploadRefused
from averager.exchange.meter import FlowMeter
from averager.exchange.reducer import AttemptOver, Reducer
from averager.peer.driver import Driver
from averager.tasks import Spawn, wait_briefly
from averager.transport.frames import pack, unpack
from averager.transport.streams import Call, Stream, StreamClosed
from averager.wire import pb
from averager.wire.greetings import DialFailure, GreetingResult, bare_greeting

_VERDICT_SECONDS = 1.0  # for a report to reach the leader, and its verdict to come back


class Connections:
    """One connection for chunks to each reducer, kept from round to round."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._open: dict[str, grpc.aio.Channel] = {}
        self._pings: dict[str, asyncio.Future[GreetingResult]] = {}

    def to(self, reducer: str, address: str) -> grpc.aio.Channel:
        if reducer not in self._open:
            self._open[reducer] = self.driver.dialer.channel(address, reducer)
        return self._open[reducer]

    async def ping(self, reducer: str, address: str) -> GreetingResult:
        """On a fresh connection. The lanes of all keys share a ping that is under way."""
        if reducer in self._pings:
            return await asyncio.shield(self._pings[reducer])
        answer = self._pings[reducer] = asyncio.Future[GreetingResult]()
        try:
            seconds = self.driver.node.clock.silence_seconds
            answer.set_result(await self.driver.dialer.greet(address, bare_greeting(reducer), seconds))
            return answer.result()
        finally:
            self._pings.pop(reducer).cancel()

    def drop(self, reducer: str) -> None:
        if connection := self._open.pop(reducer, None):
            self.driver.tasks.spawn(connection.close())

    def drop_all(self) -> None:
        for reducer in list(self._open):
            self.drop(reducer)


class RemoteLane(Lane):
    """The sender's end. It never closes its half of the stream, since the reducer counts the chunks."""

    def __init__(self, connections: Connections, attempt: str, reducer: str) -> None:
        self._connections, self._reducer, peers = connections, reducer, connections.driver.node.peers
        self._address = peers.address_of(peers.roster[reducer])
        self._header = pb.UploadHeader(attempt=attempt, sender=peers.me.id)
        self._call = Call(connections.to(reducer, self._address), "PeerService/Reduce")
        self._closed = asyncio.Event()

    async def open(self, weights: Sequence[float]) -> None:
        self._header.weights.extend(weights)
        await self._send(pb.Upload(header=self._header))

    async def send(self, chunk: Encoded) -> None:
        await self._send(pack(pb.Upload(), chunk))

    async def ping(self) -> None:
        node = self._connections.driver.node
        if self._reducer in node.peers.roster and node.member.holds(self._header.attempt):  # a head start may idle
            answer = await self._connections.ping(self._reducer, self._address)
            if isinstance(answer, DialFailure):
                raise LaneBroken(answer.reason)

    async def receive(self) -> tuple[Encoded, float]:
        try:
            data = await self._call.receive_bytes()
        except StreamClosed as error:
            if error.code == grpc.StatusCode.ABORTED:
                raise AttemptOver from None
            if error.code == grpc.StatusCode.INVALID_ARGUMENT:
                raise UploadRefused(str(error)) from None
            if error.code == grpc.StatusCode.INTERNAL:
                # gRPC has lost a status that was behind unread means. If that was ABORTED, a verdict is near.
                await wait_briefly(self._closed, _VERDICT_SECONDS)
            raise LaneBroken(str(error)) from None
        if data is None:
            raise LaneBroken("the stream ended early")
        chunk, message = unpack(pb.Chunk, data)
        return chunk, message.ready_seconds

    def close(self) -> None:
        self._closed.set()
        self._call.cancel()

    async def _send(self, upload: pb.Upload | bytes) -> None:
        try:
            await self._call.send(upload)
        except StreamClosed:
            raise SendingStopped from None


async def serve_lane(stream: Stream, reducer: Reducer, header: pb.UploadHeader, opened_at: float, spawn: Spawn) -> None:
    """The reducer's end. It does not report a lost sender, which the sender itself or the leader notices."""
    sender, ended = header.sender, asyncio.Event()
    if expected := await reducer.admit(sender, header.weights):
        spawn(_read_uploads(stream, reducer, sender, expected, ended))
    try:
        for index in range(len(reducer.ranges)):
            mean, ready_at = await reducer.mean(sender, index)
            reducer.bytes_sent += mean.size_bytes  # first, since the commit can come before the send returns
            await stream.send(pack(pb.Chunk(ready_seconds=max(ready_at - opened_at, 0.0)), mean))
    finally:
        ended.set()


async def _read_uploads(stream: Stream, reducer: Reducer, sender: str, expected: int, ended: asyncio.Event) -> None:
    meter = reducer.meters[sender] = FlowMeter(sender, expected, is_upload=True)
    try:
        for index in range(expected):
            meter.start_waiting()
            if (data := await stream.receive_bytes()) is None:
                await wait_briefly(ended, _VERDICT_SECONDS)  # a dropped call looks just like this, until it ends
                if ended.is_set():
                    return
                raise ProtocolError(f"the upload ended after {index} of {expected} chunks")
            meter.arrived()
            await reducer.add(sender, unpack(pb.Upload, data)[0])
    except (StreamClosed, AttemptOver):
        pass
    except ProtocolError as error:
        reducer.refuse(sender, error)
