"""A lane carries one peer's part of one share to its reducer, and the share's mean back."""

import abc
import asyncio
import itertools
from collections.abc import Sequence

from averager.compression.chunks import Encoded
from averager.errors import ProtocolError
from averager.exchange.reducer import Reducer


class LaneBroken(Exception):
    """The reducer cannot be reached."""


class UploadRefused(Exception):
    """The reducer finds this peer's chunks malformed, or not finite."""


class SendingStopped(Exception):
    """The lane takes no more chunks. Only receiving can tell why."""


class Lane(abc.ABC):
    """Its methods raise the errors above, `AttemptOver`, or `ProtocolError` for a mean that cannot be used."""

    @abc.abstractmethod
    async def open(self, weights: Sequence[float]) -> None:
        """Takes those of this peer's trainers, in the plan's order."""

    @abc.abstractmethod
    async def send(self, chunk: Encoded) -> None: ...

    @abc.abstractmethod
    async def receive(self) -> tuple[Encoded, float]:
        """The next chunk of the mean, and how long after the lane opened the reducer had it ready."""

    async def ping(self) -> None:  # noqa: B027
        """Checks that the reducer can still be reached at all."""

    def close(self) -> None: ...  # noqa: B027


class OwnLane(Lane):
    """To this peer's own share."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer, self._indices = reducer, itertools.count()

    async def open(self, weights: Sequence[float]) -> None:
        await self._reducer.admit(self._reducer.peer, weights)

    async def send(self, chunk: Encoded) -> None:
        try:
            chunk.require_finite()
        except ProtocolError as error:
            raise UploadRefused(str(error)) from None
        await self._reducer.add(self._reducer.peer, chunk)
        await asyncio.sleep(0)  # nothing else here is sure to yield, and heartbeats must get through

    async def receive(self) -> tuple[Encoded, float]:
        chunk, _ = await self._reducer.mean(self._reducer.peer, next(self._indices))
        return chunk, 0.0
