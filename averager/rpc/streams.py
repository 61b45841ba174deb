"""Both ends of a bidirectional call, behind one interface whose only failure is `StreamClosed`.

Never cancel a task that is inside `receive`: gRPC leaks or drops the message. End the call instead.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import grpc

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class StreamClosed(Exception):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


class Stream(Generic[Sent, Received]):
    """Takes a client's call or a server's context. One `send` at a time, and one `receive`."""

    def __init__(self, call: Any) -> None:
        self._call = call

    async def send(self, message: Sent) -> None:
        with _one_failure():
            await self._call.write(message)

    async def receive(self) -> Received | None:
        """None at the end. A server cannot tell a clean end from a dropped call, so it has to count."""
        with _one_failure():
            message = await self._call.read()
        return None if message is grpc.aio.EOF else message


class Call(Stream[Sent, Received]):
    """The client's end."""

    _is_connected = False

    async def send(self, message: Sent) -> None:
        if not self._is_connected:
            await self._connect()
        await super().send(message)

    async def finish_sending(self) -> None:
        with _one_failure():
            await self._call.done_writing()

    def cancel(self) -> None:
        self._call.cancel()

    async def _connect(self) -> None:
        """A write that waits for the connection itself never returns if the call is cancelled meanwhile."""
        connecting = asyncio.ensure_future(self._call.wait_for_connection())
        self._call.add_done_callback(lambda _: connecting.cancel())
        with _one_failure():
            await connecting
        self._is_connected = True


@contextmanager
def _one_failure() -> Iterator[None]:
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


async def unary(method: Any, request: object, timeout_seconds: float | None) -> Any:
    """Calls a unary method, which fails in the same one way."""
    with _one_failure():
        response = await method(request, timeout=timeout_seconds)
    if response is None:  # what gRPC makes of bytes that it cannot parse
        raise StreamClosed(grpc.StatusCode.DATA_LOSS, "the answer could not be parsed")
    return response
