"""Putting a state request to a keeper or trainer, from a command."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

from averager import limits
from averager.cli.status_command import TIMEOUT_SECONDS
from averager.replica.answers import keep_only_weights, read_answer
from averager.replica.documents import Reader
from averager.tasks import wait_on
from averager.transport.dialer import Dialer
from averager.transport.pipes import Pipe, pull
from averager.wire import pb

Show = Callable[[int, int], None]  # takes the bytes so far, and their total or 0


async def ask(
    dialer: Dialer, address: str, peer: str, request: pb.StateRequest, show: Show = lambda *_: None
) -> dict[str, Any]:
    """The answer's first document, through the peer at that address. Raises `ProtocolError` if it breaks off."""
    request.ticket, pipe, loop = secrets.token_hex(16), Pipe(TIMEOUT_SECONDS), asyncio.get_running_loop()

    def more() -> list[bytes]:
        show(reader.read_bytes, reader.size_bytes)
        return wait_on(loop, pipe.get())

    reader = Reader(more, largest_bytes=4 * limits.VALUES)
    receiving = asyncio.create_task(pull(request, dialer.channel(address, peer), pipe))
    try:
        document = await asyncio.to_thread(lambda: next(read_answer(reader, keep_only_weights), {}))
    finally:
        pipe.close()
        await receiving
    show(reader.read_bytes, reader.size_bytes)
    return document
