"""A bounded pipe for a donor's bytes, and carrying one over gRPC in either direction.

A pipe reports no cause when it closes early. The reader finds out from the documents' hashes whether they are whole.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import grpc

from averager.errors import ProtocolError
from averager.tasks import Signal
from averager.transport.streams import Call, Stream, StreamClosed
from averager.wire import pb
from averager.wire.greetings import HEARTBEATS_PER_SILENCE

STATE_CHUNK_BYTES = 64 * 1024  # small enough that on any usable link one arrives within the silence limit
_LARGEST_CHUNK_BYTES = 4 * STATE_CHUNK_BYTES
_CHUNKS_HELD = 16
_SILENCES_UNTIL_READER_IS_GONE = 12  # a reader may be busy applying what it has read


class ReaderGone(Exception):
    pass


class Pipe:
    def __init__(self, silence_seconds: float) -> None:
        self.silence_seconds = silence_seconds
        self.is_closed = False
        self._pieces: deque[bytes] = deque()
        self._moved = Signal()

    async def put(self, data: bytes) -> bool:
        """Returns whether anyone is still reading."""
        while len(self._pieces) >= _CHUNKS_HELD and not self.is_closed:
            await self._wait(_SILENCES_UNTIL_READER_IS_GONE * self.silence_seconds)
        if not self.is_closed:
            self._pieces.append(data)
            self._moved.notify()
        return not self.is_closed

    async def get(self) -> list[bytes]:
        """All that has arrived; nothing at the end."""
        while not self._pieces and not self.is_closed:
            await self._wait(2 * self.silence_seconds)
        pieces = list(self._pieces)
        self._pieces.clear()
        self._moved.notify()
        return pieces

    async def until_closed(self) -> None:
        await self._moved.until(lambda: self.is_closed)

    def close(self) -> None:
        self.is_closed = True
        self._moved.notify()

    async def _wait(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._moved.wait()
        except TimeoutError:
            self.close()


async def send(pipe: Pipe, pieces: Iterable[bytes]) -> None:
    for piece in pieces:
        if not await pipe.put(piece):
            raise ReaderGone
        await asyncio.sleep(0)


async def keep_alive(pipe: Pipe) -> None:
    """Waiting in line and copying a large model take a while, and the asker must not take that for a dead donor."""
    while await pipe.put(b""):  # noqa: ASYNC110
        await asyncio.sleep(pipe.silence_seconds / HEARTBEATS_PER_SILENCE)


async def fill(pipe: Pipe, stream: Stream) -> None:
    try:
        with suppress(StreamClosed, ProtocolError):
            while (chunk := await stream.receive(pb.StateChunk)) is not None:
                if len(data := chunk.data) > _LARGEST_CHUNK_BYTES or not await pipe.put(data):
                    return
    finally:
        pipe.close()


async def drain(pipe: Pipe, stream: Stream) -> None:
    try:
        with suppress(StreamClosed):
            while pieces := await pipe.get():
                for data in pieces:
                    await stream.send(pb.StateChunk(data=data))
    finally:
        pipe.close()


async def pull(request: pb.StateRequest, channel: grpc.aio.Channel, pipe: Pipe) -> None:
    """Asks for a donor's answer and fills the pipe with it. This and `push` close the channel in the end."""

    async def receive(call: Call) -> None:
        with suppress(StreamClosed):
            await call.send(request)
            await call.finish_sending()
        await fill(pipe, call)

    async with asyncio.TaskGroup() as group, channel:
        group.create_task(receive(Call(channel, "PeerService/Take")))
        await pipe.until_closed()  # closing the channel then ends a read that a silent peer would never answer


async def push(ticket: str, channel: grpc.aio.Channel, pipe: Pipe) -> None:
    async def transmit(call: Call) -> None:
        with suppress(StreamClosed):
            await call.send(pb.StateChunk(ticket=ticket))
            await drain(pipe, call)
            await call.finish_sending()
            await call.receive_bytes()
        pipe.close()

    async with asyncio.TaskGroup() as group, channel:
        sender = group.create_task(transmit(Call(channel, "PeerService/Give")))
        await pipe.until_closed()
        await asyncio.wait([sender], timeout=_SILENCES_UNTIL_READER_IS_GONE * pipe.silence_seconds)
