"""Handing something that the organiser has signed to every peer of a swarm."""

import asyncio
from collections.abc import Iterable

from averager.cli.status_command import TIMEOUT_SECONDS, require_answer
from averager.errors import PeerError
from averager.transport.dialer import Dialer
from averager.wire import pb
from averager.wire.greetings import GreetingResult, describe, is_dialable

_TOLD_AT_ONCE = 32
_LONGEST_REASON = 400


async def spread(dialer: Dialer, address: str, status: pb.Status, greeting: pb.Greeting) -> list[pb.Greeting]:
    """Returns the answers. Peers pass it on through their leader, but that may be a volunteer, so each is told."""
    turn = asyncio.Semaphore(_TOLD_AT_ONCE)

    async def tell(address: str) -> GreetingResult:
        async with turn:
            return await dialer.greet(address, greeting, TIMEOUT_SECONDS / 4)

    first = require_answer(await dialer.greet(address, greeting, TIMEOUT_SECONDS), address)
    others = [peer.address for peer in status.roster.peers if is_dialable(peer) and peer.id != first.peer.id]
    return [answer for answer in (first, *await asyncio.gather(*map(tell, others))) if isinstance(answer, pb.Greeting)]


def require_saved(what: str, answers: Iterable[pb.Greeting]) -> None:
    failures = [f"{describe(a.peer)} {a.unsaved_reason[:_LONGEST_REASON]}" for a in answers if a.unsaved_reason]
    if failures:
        raise PeerError(
            f"The {what} holds only until a restart: {'; '.join(failures)}. "
            "Fix that or set another --state-dir, and run this command again."
        )
