"""Joins a store to its peer: steps in, answers out, and chores between.

Trouble with the disk or a donor is shown in the status, and tried again. It never holds up the run.
"""

import asyncio
import errno
import logging
import secrets
import threading
import time
from collections.abc import Callable

from averager.errors import OverLimit, ProtocolError
from averager.keeper import chores
from averager.keeper.agenda import Agenda, Chore, Fetch, Fold, Obey, is_of_other_origin
from averager.keeper.chronicle_saver import ChronicleSaver
from averager.keeper.donor import Donor
from averager.keeper.fetching import fetch
from averager.keeper.intake import Intake
from averager.keeper.memory import release_memory
from averager.keeper.priority import at_low_priority
from averager.peer.peer import Peer
from averager.replica.documents import Reader
from averager.store import Damaged, Store
from averager.store.budget import journal_fullness
from averager.tasks import Tasks, wait_on
from averager.text import quoted, size
from averager.transport.pipes import Pipe
from averager.wire import pb

logger = logging.getLogger("averager")

_LONGEST_TROUBLE = 500
_RANGES_SHOWN = 16
_WRITING_SECONDS = 30.0  # that an answer or a shutdown waits for the queue


class Keeper:
    def __init__(self, peer: Peer, run: str, store: Store, chronicle: pb.Chronicle, memory_bytes: float) -> None:
        self.run, self.store, self._memory_bytes = run, store, memory_bytes
        self._intake, self._agenda = Intake(), Agenda()
        self._failure = ""  # of the last chore or write
        self._why_not_restored = ""  # for the last directive
        self._shown_trouble = ""
        self._download: Pipe | None = None
        self._stopping = threading.Event()
        self._peer = peer.attach_keeper(run, self._intake.receive)
        self._workers, self._listeners = Tasks(self._peer.halt), Tasks(self._peer.halt)
        self._peer.restore_chronicle(chronicle)
        self._chronicle_saver = ChronicleSaver(self._peer, store, self._stopping)
        self._publish()
        self._workers.spawn(self._chronicle_saver.run())
        self._workers.spawn(self._write_steps())
        self._workers.spawn(self._do_chores())
        self._listeners.spawn(self._answer_requests())
        self._listeners.spawn(self._keep_publishing())

    async def close(self) -> None:
        """Writes the steps that it has received, and leaves the rest for the next start."""
        self._stopping.set()
        if self._download:
            self._download.close()
        await self._listeners.finish(0)
        self._peer.updated.notify()
        await self._workers.finish(_WRITING_SECONDS)
        await self._chronicle_saver.save()

    @property
    def _history(self) -> pb.History:
        return self._intake.history_from(self.store.contents.head)

    async def _write_steps(self) -> None:
        queue = self._intake.queue
        while await self._until(lambda: queue) or queue:
            try:
                await asyncio.to_thread(self.store.add_step, queue[0])
            except OSError as error:
                queue.clear()
                await self._on_disk_error(error)
            else:
                self._agenda.note_step(queue.popleft().plan.step)
                if not self.store.contents.has_gap:
                    self._failure = ""
            self._peer.updated.notify()

    async def _do_chores(self) -> None:
        while await self._until(self._next_chore):
            base = self.store.contents.chain[:1]
            try:
                await self._do(self._next_chore())
            except Damaged as damage:
                await asyncio.to_thread(self.store.set_aside, damage)
            except OSError as error:
                await self._on_disk_error(error)
            self._peer.updated.notify()
            if self.store.contents.chain[:1] != base:
                await asyncio.to_thread(release_memory)

    async def _answer_requests(self) -> None:
        donor = Donor(self.store, self._listeners.spawn, self._until_written, self._until_folded)
        while True:
            self._listeners.spawn(donor.answer(*await self._peer.next_request()))

    async def _keep_publishing(self) -> None:
        while True:
            await self._peer.updated.wait()
            self._publish()

    def _next_chore(self) -> Chore | None:
        peer, contents = self._peer, self.store.contents
        status = None if self._intake.is_full else peer.head_status  # what it fetched would wait for the same disk
        return self._agenda.next_chore(contents, self._history, status, peer.directive, time.monotonic())

    async def _do(self, chore: Chore | None) -> None:
        agenda, failure = self._agenda, ""
        match chore:
            case Obey(directive):
                try:
                    await asyncio.to_thread(chores.obey, self.store, directive)
                    self._why_not_restored = ""
                except chores.CannotRestore as error:
                    self._why_not_restored = str(error)
                agenda.obeyed_era = directive.era
            case Fetch(request, status):
                failure = await self._fetch(request, status)
            case Fold():
                await self._fold()
        self._failure = failure

    async def _fold(self) -> None:
        agenda, base = self._agenda, self.store.contents.chain[0]
        try:
            has_drifted = await asyncio.to_thread(at_low_priority, lambda: chores.fold(self.store, self._stopping))
            if has_drifted and not agenda.has_drifted:
                agenda.has_drifted = True
                logger.warning("The kept weights of run %r differ from its trainers', and need reloading.", self.run)
        except chores.CannotFold as error:
            logger.warning("The steps of run %r need a new snapshot from a trainer: %s.", self.run, error)
            agenda.unfoldable_id = base.history.id
        agenda.is_fold_wanted = False

    async def _fetch(self, request: pb.StateRequest, status: pb.HeadStatus) -> str:
        """Returns why it failed, if it did."""
        request.ticket, loop, before = secrets.token_hex(16), asyncio.get_running_loop(), self.store.contents.chain[:1]
        pipe = self._download = self._peer.take(request)
        reader = Reader(lambda: wait_on(loop, pipe.get()), int(self._memory_bytes))
        try:
            await asyncio.to_thread(fetch, self.store, reader, status)
        except ProtocolError as error:
            self._agenda.donors[request.donor.trainer].fail(time.monotonic())
            if isinstance(error, OverLimit):
                return f"the replica needs more than {size(self._memory_bytes)}. Raise --memory"
            return f"catching up from {quoted(request.donor.name)} failed: {error}"
        finally:
            pipe.close()
        self._agenda.note_fetched(time.monotonic(), has_new_snapshot=self.store.contents.chain[:1] != before)
        logger.info("Keeping run %r at step %d, from %r.", self.run, self.store.contents.head.step, request.donor.name)
        return ""

    async def _on_disk_error(self, error: OSError) -> None:
        self._failure = f"cannot use {self.store.folder} ({error.strerror})"
        self._agenda.disk.fail(time.monotonic())
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            await asyncio.to_thread(self.store.make_room)

    async def _until(self, condition: Callable[[], object]) -> bool:
        """Returns false once the keeper is to stop."""
        await self._peer.updated.until(lambda: self._stopping.is_set() or condition())
        return not self._stopping.is_set()

    async def _until_written(self) -> None:
        if queue := self._intake.queue:
            last = queue[-1]
            await self._peer.updated.until(lambda: last not in queue, _WRITING_SECONDS)

    async def _until_folded(self) -> None:
        agenda, store, wanted = self._agenda, self.store, self.store.contents.head.step

        def is_done() -> bool:
            contents = store.contents
            if not (contents.journal and agenda.can_fold(contents)) or contents.chain[0].history.step >= wanted:
                return True
            if not agenda.is_fold_wanted:
                agenda.is_fold_wanted = True
                self._peer.updated.notify()
            return time.monotonic() < agenda.disk.until

        await self._until(is_done)

    def _publish(self) -> None:
        contents, history, trouble = self.store.contents, self._history, self._trouble()
        base = contents.chain[0] if contents.chain else None
        is_stuck = time.monotonic() < self._agenda.disk.until or journal_fullness(contents) >= 1
        keeper = pb.Keeper(lineage=base.lineage if base else b"", history=history, trouble=trouble)
        keeper.is_receiving = not (self._intake.is_full or is_stuck or self._holds_other_origin())
        keeper.saved_step, keeper.disk_bytes = contents.head.step, contents.size_bytes
        keeper.applied_step = base.history.step if base and not self._agenda.can_fold(contents) else history.step
        for steps in contents.held_steps[-_RANGES_SHOWN:]:
            keeper.restorable.add(first=steps[0], last=steps[-1])
        self._peer.publish(keeper)
        if trouble and trouble != self._shown_trouble:
            logger.warning("The keeper of run %r is at step %d, and stuck: %s.", self.run, history.step, trouble)
        self._shown_trouble = trouble

    def _trouble(self) -> str:
        if self._holds_other_origin():
            return "the run goes on from another history than this one. Move the keeper's folder away to keep that"
        if self._why_not_restored and self.store.contents.head.era < self._agenda.obeyed_era:
            return self._why_not_restored
        if trouble := self._peer.why_unsupported or self._failure:
            return trouble[:_LONGEST_TROUBLE]
        return "its journal is full, and waits for a new snapshot" if journal_fullness(self.store.contents) >= 1 else ""

    def _holds_other_origin(self) -> bool:
        status = self._peer.head_status
        return status is not None and is_of_other_origin(self.store.contents.head, status)
