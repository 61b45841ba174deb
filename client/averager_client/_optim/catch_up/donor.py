"""Answers other trainers' wishes to catch up, in the background, whatever the training loop is doing.

An answer is a row of documents: {"snapshot": …} if the journal will not do, then {"step": …} for each later step,
those taken meanwhile included, and {"end": true}.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from averager.errors import AveragerError
from averager.peer.transfer.pipes import PARCEL_BYTES, Pipe
from averager.replica.documents import Document
from averager.swarm.planning.heads import history_after
from averager.swarm.state.peers import HEARTBEATS_PER_SILENCE
from averager.wire import pb
from averager_client._optim.catch_up.journal import Journal, outcome_to_tree, payload_bytes
from averager_client._optim.state.replica import Replica
from averager_client._rounds.sequence import Outcome
from averager_client._rounds.trainer import Trainer

logger = logging.getLogger("averager")

T = TypeVar("T")

_SNAPSHOTS_AT_ONCE = 2  # each is a copy of the whole state
_BACKLOG_PER_SNAPSHOT = 2  # a link that falls further behind than this many snapshots' bytes cannot keep up
_STEP_WAIT_SECONDS = 5.0


class _ReaderGone(Exception):
    pass


class Donor:
    def __init__(self, trainer: Trainer, replica: Replica, journal: Journal) -> None:
        self._trainer = trainer
        self._replica = replica
        self._journal = journal
        self._snapshots = asyncio.Semaphore(_SNAPSHOTS_AT_ONCE)
        self._smallest_snapshot_bytes = sum(tensor.nbytes for tensor in replica.pending.values())

    async def serve(self) -> None:
        answers: set[asyncio.Task[None]] = set()
        try:
            with suppress(AveragerError):  # the training loop hears of it too
                while True:
                    wish, pipe = await self._trainer.attachment.next_wish()
                    answers.add(answer := self._trainer.transfers.spawn(self._answer(wish, pipe)))
                    answer.add_done_callback(answers.discard)
        except asyncio.CancelledError:
            for answer in answers:  # the model is about to hold weights that are not this history's
                answer.cancel()
            raise

    async def _answer(self, wish: pb.StateRequest, pipe: Pipe) -> None:
        keeping_alive = asyncio.create_task(_keep_alive(pipe))
        try:
            with self._journal.reading() as reader:
                await self._send_all(wish, pipe, reader)
        except _ReaderGone:
            pass
        except (AveragerError, RuntimeError) as error:
            logger.warning("Another trainer cannot catch up from this one: %s", error)
        finally:
            keeping_alive.cancel()
            pipe.close()

    async def _send_all(self, wish: pb.StateRequest, pipe: Pipe, reader: object) -> None:
        history, allowance_bytes = wish.since, 0
        steps = await self._locked(lambda: self._worth_replaying(wish))
        if steps is None:
            async with self._snapshots:
                history, snapshot = await self._locked(lambda: self._take_snapshot(reader))
                allowance_bytes = _BACKLOG_PER_SNAPSHOT * snapshot.size_bytes
                await _send(pipe, snapshot)
                del snapshot
        while steps := await self._locked(lambda: self._steps_after(history, reader, allowance_bytes)):  # noqa: B023
            for outcome in steps:
                await _send(pipe, Document({"step": outcome_to_tree(outcome)}))
            history = history_after(steps[-1].plan)
        if steps is not None:
            await _send(pipe, Document({"end": True}))

    async def _locked(self, read: Callable[[], T]) -> T:
        def locked() -> T:
            with self._replica.changed:
                return read()

        return await asyncio.to_thread(locked)

    def _worth_replaying(self, wish: pb.StateRequest) -> list[Outcome] | None:
        replica = self._replica
        # The leader counts this trainer at the head from the commit on, a moment before it has taken the step.
        replica.changed.wait_for(lambda: replica.history.samples >= wish.head.samples, _STEP_WAIT_SECONDS)
        steps = self._journal.after(wish.since.id)
        backlog_bytes = sum(map(payload_bytes, (steps or [])[1:]))
        return steps if backlog_bytes <= _BACKLOG_PER_SNAPSHOT * self._smallest_snapshot_bytes else None

    def _take_snapshot(self, reader: object) -> tuple[pb.History, Document]:
        history, snapshot = self._replica.history, Document({"snapshot": self._replica.snapshot()})
        self._journal.hold(reader, history.step, _BACKLOG_PER_SNAPSHOT * snapshot.size_bytes)
        return history, snapshot

    def _steps_after(self, history: pb.History, reader: object, allowance_bytes: int) -> list[Outcome] | None:
        self._journal.hold(reader, self._replica.history.step, allowance_bytes)
        return [] if history.id == self._replica.history.id else self._journal.after(history.id)


async def _send(pipe: Pipe, document: Document) -> None:
    for part in document.parts(PARCEL_BYTES):
        if not await pipe.put(part):
            raise _ReaderGone
        await asyncio.sleep(0)


async def _keep_alive(pipe: Pipe) -> None:
    """Copying a large model takes a while, and the asker must not take that for death."""
    while await pipe.put(b""):  # noqa: ASYNC110
        await asyncio.sleep(pipe.silence_seconds / HEARTBEATS_PER_SILENCE)
