"""A lane carries one peer's part of one share to its reducer, and the share's mean back."""

import asyncio
from typing import Protocol

from averager.compression.chunks import Encoded
from averager.errors import ProtocolError
from averager.exchange.reducer import Reduction


class LaneBroken(Exception):
    """The reducer cannot be reached."""


class UploadRefused(Exception):
    """The reducer finds this peer's chunks malformed, or not finite."""


class SendingStopped(Exception):
    """The lane takes no more chunks. Only receiving can tell why."""


class Lane(Protocol):
    """Its methods raise the errors above, `AttemptOver`, or `ProtocolError` for a mean that cannot be used."""

    async def send(self, chunk: Encoded) -> None: ...

    async def finish_sending(self) -> None: ...

    async def receive(self) -> tuple[Encoded, float]:
        """The next chunk of the mean, and how long after the lane opened the reducer had it ready."""

    async def probe(self) -> None:
        """Checks that the reducer can still be reached at all."""

    def close(self) -> None: ...


class OwnLane:
    """To this peer's own share."""

    def __init__(self, reduction: Reduction, me: str) -> None:
        self._reduction = reduction
        self._me = me
        self._received = 0
        reduction.admit(me)

    async def send(self, chunk: Encoded) -> None:
        try:
            chunk.require_finite()
        except ProtocolError as error:
            raise UploadRefused(str(error)) from None
        await self._reduction.add(self._me, chunk)
        await asyncio.sleep(0)  # nothing else here is sure to let heartbeats through

    async def finish_sending(self) -> None:
        pass

    async def receive(self) -> tuple[Encoded, float]:
        chunk, _ = await self._reduction.mean(self._me, self._received)
        self._received += 1
        return chunk, 0.0

    async def probe(self) -> None:
        pass

    def close(self) -> None:
        pass
