"""Both ends of a call, behind one interface that fails with `StreamClosed`, or `ProtocolError` for bad bytes.

Never cancel a task that is inside `receive`: gRPC leaks or drops the message. End the call instead.
"""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.message import Message

from averager.errors import AuthError, OverLimit, ProtocolError
from averager.wire import pb
from averager.wire.checks import M, parse

CRASHED = grpc.StatusCode.DATA_LOSS  # unlike UNKNOWN and INTERNAL, gRPC never sets it for a lost connection
# The status for each kind of error. After any of these, asking again would not help.
STATUSES = {
    AuthError: grpc.StatusCode.PERMISSION_DENIED,
    OverLimit: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ProtocolError: grpc.StatusCode.INVALID_ARGUMENT,
    Exception: CRASHED,
}
ERROR_STATUSES = STATUSES.values()

_LOOKS_FOR_LATE_STATUS = 50
_SECONDS_BETWEEN_LOOKS = 0.002


class StreamClosed(Exception):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


class Stream:
    """Takes a client's call or a server's context. One `send` at a time, and one `receive`."""

    def __init__(self, call: Any) -> None:
        self._call = call

    async def send(self, message: Message | bytes) -> None:
        with _as_stream_closed():
            await self._call.write(message if isinstance(message, bytes) else message.SerializeToString())

    async def receive_bytes(self) -> bytes | None:
        """None at the end. A server cannot tell a clean end from a dropped call, so it has to count."""
        with _as_stream_closed():
            data = await self._call.read()
        return data if isinstance(data, bytes) else None

    async def receive(self, kind: type[M]) -> M | None:
        data = await self.receive_bytes()
        return None if data is None else parse(kind, data)

    async def expect(self, kind: type[M]) -> M:
        if (message := await self.receive(kind)) is None:
            raise ProtocolError(f"the stream ended where a {kind.__name__} was due")
        return message


class Call(Stream):
    """The client's end."""

    def __init__(self, channel: grpc.aio.Channel, method: str) -> None:
        """`method` is as in "PeerService/Follow"."""
        super().__init__(channel.stream_stream(f"/averager.v1.{method}")())
        self._is_connected = False
        self._status = grpc.StatusCode.INTERNAL, ""
        self._call.add_done_callback(lambda _: self._note_status())

    async def send(self, message: Message | bytes) -> None:
        if not self._is_connected:
            await self._connect()
        await super().send(message)

    async def receive_bytes(self) -> bytes | None:
        try:
            return await super().receive_bytes()
        except StreamClosed as error:
            if error.code != grpc.StatusCode.INTERNAL:
                raise
        code, details = await self._servers_status()
        if code != grpc.StatusCode.OK:
            raise StreamClosed(code, details or code.name)
        return None

    async def finish_sending(self) -> None:
        with _as_stream_closed():
            await self._call.done_writing()

    def cancel(self) -> None:
        self._call.cancel()

    async def _connect(self) -> None:
        """Done apart from the first write, which would never return if the call were cancelled while it connects."""
        connecting = asyncio.ensure_future(self._call.wait_for_connection())
        self._call.add_done_callback(lambda _: connecting.cancel())
        with _as_stream_closed():
            await connecting
        self._is_connected = True

    async def _servers_status(self) -> tuple[grpc.StatusCode, str]:
        """When a write crosses the server's status, gRPC sets INTERNAL, and whichever comes second replaces the other.

        Only the first is announced, so a late status has to be looked for. Behind unread messages it never comes.
        """
        for _ in range(_LOOKS_FOR_LATE_STATUS):
            if self._status[0] != grpc.StatusCode.INTERNAL:
                break
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            self._note_status()
        return self._status

    def _note_status(self) -> None:
        self._status = _at_once(self._call.code()), _at_once(self._call.details())


def _at_once(getter: Coroutine[Any, Any, Any]) -> Any:
    """The result of a coroutine that has nothing to wait for, before any other task can run."""
    try:
        getter.send(None)
    except StopIteration as finished:
        return finished.value


@contextmanager
def _as_stream_closed() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise StreamClosed(error.code(), error.details() or error.code().name) from None
    except (asyncio.InvalidStateError, grpc.aio.BaseError) as error:
        raise StreamClosed(grpc.StatusCode.UNAVAILABLE, f"the call has ended ({error})") from None
    except asyncio.CancelledError:
        # Cancelling a call or closing its channel raises this in tasks that nobody cancelled.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise StreamClosed(grpc.StatusCode.CANCELLED, "the call was cancelled") from None


async def unary(
    channel: grpc.aio.Channel, method: str, request: Message, kind: type[M], timeout_seconds: float | None = None
) -> M:
    """Fails with `StreamClosed` alone."""
    call: Any = channel.unary_unary(f"/averager.v1.{method}")
    with _as_stream_closed():
        data = await call(request.SerializeToString(), timeout=timeout_seconds)
    try:
        return parse(kind, data or b"")
    except ProtocolError as error:
        raise StreamClosed(CRASHED, str(error)) from None


async def ask_status(channel: grpc.aio.Channel, timeout_seconds: float, *, forwarded: bool = False) -> pb.Status:
    request = pb.StatusRequest(forwarded=forwarded)
    return await unary(channel, "PeerService/GetStatus", request, pb.Status, timeout_seconds)
