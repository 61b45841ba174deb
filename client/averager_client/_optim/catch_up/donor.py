"""Answers other trainers' requests to catch up, in the background, whatever the training loop is doing.

An asker takes keep-alives before the first byte for progress, so every wait before that byte must end by itself.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from averager.compression.devices import finish_all_streams, is_confined
from averager.errors import ConfigError, report_crash
from averager.replica.documents import Document
from averager.replica.journal import Journal
from averager.replica.replica import Tree
from averager.replica.steps import CommittedStep
from averager.transport.pipes import STATE_CHUNK_BYTES, Pipe, ReaderGone, keep_alive, send
from averager.wire import pb
from averager.wire.history import history_after
from averager_client._link.errands import Errands
from averager_client._link.link import PeerLink
from averager_client._optim.work import Work

logger = logging.getLogger("averager")

T = TypeVar("T")

_SNAPSHOTS_AT_ONCE = 2  # each is a copy of the whole state
_BACKLOG_PER_SNAPSHOT = 2  # a link that falls further behind than this many snapshots' bytes cannot keep up
_STEP_WAIT_SECONDS = 5.0
_STUCK_SECONDS = 300.0  # no step or copy holds the replica's lock this long
_ERRAND_SECONDS = 30.0


class _Stuck(Exception):
    """The answer just breaks off, so that the asker tries another donor for as long as its `timeout` allows."""


class DonorService:
    def __init__(self, link: PeerLink, work: Work, journal: Journal, annotate: Callable[[Tree], Tree]) -> None:
        """`annotate` adds to a snapshot what keepers need."""
        self._link, self._changed, self._replica, self._journal = link, work.changed, work.replica, journal
        self._annotate, self._answers = annotate, set[asyncio.Task[None]]()
        self._snapshots = asyncio.Semaphore(_SNAPSHOTS_AT_ONCE)
        self._tensors = work.replica.weights.parameters.values()
        self._smallest_snapshot_bytes = sum(tensor.nbytes for tensor in work.pending.values())
        self.errands = Errands()

    @property
    def is_answering(self) -> bool:
        return bool(self._answers)

    async def start(self) -> None:
        self._serving = self._link.tasks.spawn(self._serve())

    async def stop(self) -> None:
        """The model is about to hold weights that are not this history's."""
        self._serving.cancel()
        await asyncio.wait([self._serving, *self._answers])

    async def _serve(self) -> None:
        try:
            while True:
                request, pipe = await self._link.next_state_request()
                self._answers.add(answer := self._link.transfers.spawn(self._answer(request, pipe)))
                answer.add_done_callback(self._answers.discard)
        except asyncio.CancelledError:
            for answer in self._answers:
                answer.cancel()
            raise

    async def _answer(self, request: pb.StateRequest, pipe: Pipe) -> None:
        keeping_alive = self._link.tasks.spawn(keep_alive(pipe))
        try:
            with suppress(ReaderGone, _Stuck), self._journal.reading() as reader:
                await (self._send_weights(pipe) if request.weights_only else self._send_all(request, pipe, reader))
        except ConfigError as error:
            with suppress(ReaderGone):
                await _send(pipe, Document({"failure": str(error), "unsendable": True}))
        except Exception as error:  # only the asker fails: this replica is intact, and may be the run's last
            with suppress(ReaderGone):
                await _send(pipe, Document({"failure": report_crash("sending the replica", error)}))
        finally:
            keeping_alive.cancel()
            pipe.close()

    async def _send_weights(self, pipe: Pipe) -> None:
        async with self._snapshots:
            await _send(pipe, await self._reading_devices(lambda: self._snapshot(weights_only=True)))
        await _send(pipe, Document({"end": True}))

    async def _send_all(self, request: pb.StateRequest, pipe: Pipe, reader: object) -> None:
        history, allowance_bytes = request.since, 0
        steps = await self._locked(lambda: self._worth_replaying(request))
        if steps is None:
            async with self._snapshots:
                if pipe.is_closed:
                    raise ReaderGone
                history, snapshot = await self._reading_devices(lambda: self._take_snapshot(reader))
                allowance_bytes = _BACKLOG_PER_SNAPSHOT * snapshot.size_bytes
                await _send(pipe, snapshot)
                del snapshot
        while steps := await self._locked(lambda: self._steps_after(history, reader, allowance_bytes)):  # noqa: B023
            if not _can_replay(request, steps):
                return  # it asks again, and then gets a snapshot
            for step in steps:
                await _send(pipe, Document({"step": step.as_tree()}))
            history = history_after(steps[-1].plan)
        if steps is not None:
            await _send(pipe, Document({"end": True}))

    async def _locked(self, read: Callable[[], T]) -> T:
        if not threading.main_thread().is_alive():  # the script has ended, and Python has stopped its thread pools
            return self._with_lock(read)
        return await asyncio.to_thread(self._with_lock, read)

    async def _reading_devices(self, read: Callable[[], T]) -> T:
        """As `_locked`, but on the training thread if a device needs that."""
        if not any(is_confined(tensor.device) for tensor in self._tensors):
            return await self._locked(read)
        errand = self.errands.submit(lambda: self._with_lock(read))
        done = asyncio.wrap_future(errand)
        try:
            await asyncio.wait([done], timeout=_ERRAND_SECONDS)
            if errand.cancel():  # it has not begun
                logger.warning("A trainer waits for a snapshot, which this device allows only in step() or sync().")
                raise _Stuck
            return await done
        finally:
            done.cancel()

    def _with_lock(self, read: Callable[[], T]) -> T:
        if not self._changed.acquire(timeout=_STUCK_SECONDS):
            raise _Stuck
        try:
            return read()
        finally:
            self._changed.release()

    def _worth_replaying(self, request: pb.StateRequest) -> list[CommittedStep] | None:
        # The leader counts this trainer at the head from the commit on, a moment before it has taken the step.
        self._changed.wait_for(lambda: self._newest().samples >= request.head.samples, _STEP_WAIT_SECONDS)
        if (steps := self._journal.after(request.since.id)) is None or not _can_replay(request, steps):
            return None
        backlog_bytes = sum(step.size_bytes for step in steps[1:])
        return steps if backlog_bytes <= _BACKLOG_PER_SNAPSHOT * self._smallest_snapshot_bytes else None

    def _take_snapshot(self, reader: object) -> tuple[pb.History, Document]:
        history, snapshot = self._replica.history, self._snapshot(weights_only=False)
        self._journal.hold(reader, history.step, _BACKLOG_PER_SNAPSHOT * snapshot.size_bytes)
        return history, snapshot

    def _snapshot(self, *, weights_only: bool) -> Document:
        finish_all_streams(self._tensors)  # the last step may still be running, in a stream of the user's
        return Document({"snapshot": self._annotate(self._replica.snapshot(weights_only=weights_only))})

    def _steps_after(self, history: pb.History, reader: object, allowance_bytes: int) -> list[CommittedStep] | None:
        self._journal.hold(reader, self._replica.history.step, allowance_bytes)
        return [] if history.id == self._newest().id else self._journal.after(history.id)

    def _newest(self) -> pb.History:
        arrived = self._journal.arrived
        return history_after(arrived.plan) if arrived else self._replica.history


def _can_replay(request: pb.StateRequest, steps: list[CommittedStep]) -> bool:
    return request.knows_lr_scale or all(step.lr_scale == 1 for step in steps)


async def _send(pipe: Pipe, document: Document) -> None:
    await send(pipe, document.pieces(STATE_CHUNK_BYTES))
