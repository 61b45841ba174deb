"""Both ends of a lane between two peers, over gRPC."""

import asyncio
import time

import grpc

from averager.compression.chunks import Encoded
from averager.errors import ProtocolError
from averager.exchange.lanes import LaneBroken, SendingStopped, UploadRefused
from averager.exchange.meter import FlowMeter
from averager.exchange.reducer import AttemptOver, Reduction
from averager.swarm.membership.contacts import Trouble
from averager.swarm.state.peers import View
from averager.tasks import Tasks, wait_briefly
from averager.transport.dialer import Dialer, bare_greeting
from averager.transport.frames import Frame, pack
from averager.transport.streams import Call, Stream, StreamClosed
from averager.wire import pb

_VERDICT_SECONDS = 1.0  # for a reducer's word to reach the leader, and the leader's to get here


class Connections:
    """One connection for chunks to each reducer, kept from round to round."""

    def __init__(self, view: View, dialer: Dialer, tasks: Tasks) -> None:
        self._view = view
        self._dialer = dialer
        self._tasks = tasks
        self._open: dict[str, grpc.aio.Channel] = {}

    def open_lane(self, attempt: str, reducer: str) -> "RemoteLane":
        if reducer not in self._open:
            self._open[reducer] = self._dialer.channel(self._address(reducer), reducer)
        header = pb.UploadHeader(attempt=attempt, sender=self._view.me.id)
        return RemoteLane(self, reducer, Call(self._open[reducer], "PeerService/Reduce"), header)

    def drop(self, reducer: str) -> None:
        if connection := self._open.pop(reducer, None):
            self._tasks.spawn(connection.close())

    def drop_all(self) -> None:
        for reducer in list(self._open):
            self.drop(reducer)

    async def probe(self, reducer: str) -> None:
        if reducer in self._view.roster:
            answer = await self._dialer.greet(
                self._address(reducer), bare_greeting(reducer), self._view.silence_seconds
            )
            if isinstance(answer, Trouble):
                raise LaneBroken(answer.reason)

    def _address(self, reducer: str) -> str:
        return self._view.address_of(self._view.roster[reducer])


class RemoteLane:
    def __init__(self, connections: Connections, reducer: str, call: Call, header: pb.UploadHeader) -> None:
        self._connections = connections
        self._reducer = reducer
        self._call = call
        self._header: pb.UploadHeader | None = header
        self._closed = asyncio.Event()

    async def send(self, chunk: Encoded) -> None:
        await self._send_header()
        await self._send(pack(pb.Upload(), chunk))

    async def finish_sending(self) -> None:
        await self._send_header()  # The reducer counts chunks, so closing this half would only cost a message.

    async def receive(self) -> tuple[Encoded, float]:
        try:
            data = await self._call.receive_bytes()
        except StreamClosed as error:
            if error.code == grpc.StatusCode.ABORTED:
                raise AttemptOver from None
            if error.code == grpc.StatusCode.INVALID_ARGUMENT:
                raise UploadRefused(str(error)) from None
            if error.code == grpc.StatusCode.INTERNAL:
                # This replaces any status that crosses a write, ABORTED included. If it was that, a verdict is near.
                await wait_briefly(self._closed, _VERDICT_SECONDS)
            raise LaneBroken(str(error)) from None
        if data is None:
            raise LaneBroken("the stream ended early")
        frame = Frame(pb.Chunk, data)
        return frame.chunk(), frame.message.ready_seconds

    async def probe(self) -> None:
        await self._connections.probe(self._reducer)

    def close(self) -> None:
        self._closed.set()
        self._call.cancel()

    async def _send_header(self) -> None:
        if self._header is not None:
            header, self._header = self._header, None
            await self._send(pb.Upload(header=header))

    async def _send(self, upload: pb.Upload | bytes) -> None:
        try:
            await self._call.send(upload)
        except StreamClosed:
            raise SendingStopped from None


async def serve_lane(stream: Stream, reduction: Reduction, sender: str, tasks: Tasks) -> None:
    """The reducer's end. A lost sender is not its concern: the sender or the leader notices that."""
    opened_at, ended = time.monotonic(), asyncio.Event()
    if owed := reduction.admit(sender):
        tasks.spawn(_read_uploads(stream, reduction, sender, owed, ended))
    try:
        for index in range(len(reduction.ranges)):
            mean, ready_at = await reduction.mean(sender, index)
            reduction.bytes_sent += mean.size_bytes  # first, since the commit can come before the send returns
            await stream.send(pack(pb.Chunk(ready_seconds=max(ready_at - opened_at, 0.0)), mean))
    finally:
        ended.set()


async def _read_uploads(stream: Stream, reduction: Reduction, sender: str, owed: int, ended: asyncio.Event) -> None:
    meter = reduction.meters[sender] = FlowMeter(sender, owed, is_upload=True)
    try:
        for index in range(owed):
            meter.start_waiting()
            if (data := await stream.receive_bytes()) is None:
                await wait_briefly(ended, _VERDICT_SECONDS)  # a dropped call looks just like this, until it ends
                if ended.is_set():
                    return
                raise ProtocolError(f"the upload ended after {index} of {owed} chunks")
            meter.arrived()
            await reduction.add(sender, Frame(pb.Upload, data).chunk())
    except (StreamClosed, AttemptOver):
        pass
    except (ProtocolError, RuntimeError, MemoryError) as error:
        reduction.fail(sender, error)
