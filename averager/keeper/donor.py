"""A keeper's answers to state requests. They come straight from its files, so any number take little memory."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any

from averager.replica.answers import keep_only_weights
from averager.replica.documents import Document
from averager.replica.histories import history_as_tree
from averager.store import Contents, Damaged, Record, Store
from averager.store.excerpts import excerpt
from averager.transport.pipes import STATE_CHUNK_BYTES, Pipe, ReaderGone, keep_alive, send
from averager.wire import pb

logger = logging.getLogger("averager")

Wait = Callable[[], Awaitable[None]]

_JOURNAL_WORTH_FOLDING = 0.25  # of its snapshot's size, before both would be sent


class Donor:
    def __init__(self, store: Store, spawn: Callable[..., asyncio.Task[None]], written: Wait, folded: Wait) -> None:
        """`written` waits until the steps received so far are in the store, and `folded` until they are applied."""
        self._store, self._spawn, self._written, self._folded = store, spawn, written, folded

    async def answer(self, request: pb.StateRequest, pipe: Pipe) -> None:
        keeping_alive = self._spawn(keep_alive(pipe))
        try:
            with suppress(ReaderGone):
                await self._written()
                if request.history_at:
                    await self._send_history(request.history_at, pipe)
                elif request.weights_only:
                    await self._send_weights(pipe)
                else:
                    await self._send_replica(request, pipe)
        except Damaged as damage:  # the answer breaks off, and the next one comes from the other files
            await asyncio.to_thread(self._store.set_aside, damage)
        except OSError as error:
            logger.warning("Cannot read from %s: %s.", self._store.folder, error.strerror)
        finally:
            keeping_alive.cancel()
            pipe.close()

    async def _send_replica(self, request: pb.StateRequest, pipe: Pipe) -> None:
        contents = self._store.contents
        records = contents.steps_after(request.since.id)
        if records is None or _size_of(records) > _size_of(contents.chain) or not _can_replay(request, records):
            if _is_worth_folding(contents) or not _can_replay(request, contents.journal):
                await self._folded()
            records = self._store.contents.chain
        while records:
            if not _can_replay(request, records):
                return
            for record in records:
                await _send_from_thread(pipe, record.pieces())
            await self._written()
            records = self._store.contents.steps_after(records[-1].history.id)
        if records is not None:
            await send(pipe, Document({"end": True}).pieces(STATE_CHUNK_BYTES))

    async def _send_history(self, step: int, pipe: Pipe) -> None:
        contents = self._store.contents
        if record := contents.held_at(step):
            await asyncio.to_thread(contents.verify_up_to, record)
            await send(pipe, Document({"history": history_as_tree(record.history)}).pieces(STATE_CHUNK_BYTES))

    async def _send_weights(self, pipe: Pipe) -> None:
        await self._folded()
        for snapshot in self._store.contents.chain[:1]:
            await _send_from_thread(pipe, excerpt(snapshot, _without_optimizers))
            await send(pipe, Document({"end": True}).pieces(STATE_CHUNK_BYTES))


async def _send_from_thread(pipe: Pipe, pieces: Iterator[bytes]) -> None:
    while (data := await asyncio.to_thread(next, pieces, None)) is not None:
        await send(pipe, (data[first : first + STATE_CHUNK_BYTES] for first in range(0, len(data), STATE_CHUNK_BYTES)))


def _can_replay(request: pb.StateRequest, records: list[Record]) -> bool:
    return request.knows_lr_scale or not any(record.is_scaled for record in records)


def _is_worth_folding(contents: Contents) -> bool:
    """Under DiLoCo it always is: only a fold brings the inner optimizer's copies of the weights along."""
    base = contents.chain[:1]
    return any(record.is_outer for record in base) or contents.journal_bytes > _JOURNAL_WORTH_FOLDING * _size_of(base)


def _size_of(records: list[Record]) -> int:
    return sum(record.size_bytes for record in records)


def _without_optimizers(document: dict[str, Any]) -> None:
    keep_only_weights(document["snapshot"])
