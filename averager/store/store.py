"""One run's folder. Its methods block, and several threads may call them at once.

- Whenever the process dies, the folder opens to a whole step that really happened.
- Files are deleted only to keep to the budget. Those that are damaged or given up are moved aside.
"""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import filelock

from averager.errors import ConfigError
from averager.files import DRAFT_SUFFIX, file_name_for, sync_folder
from averager.replica.steps import CommittedStep
from averager.store.budget import Periods, surplus
from averager.store.contents import Contents
from averager.store.records import SUFFIXES, Damaged, Record
from averager.wire import pb
from averager.wire.history import history_after

logger = logging.getLogger("averager")

_ABANDONED_KEPT = 3


class Store:
    def __init__(self, root: Path, run: str, periods: Periods = ()) -> None:
        """Raises `ConfigError` rather than open as if a run that it once held had never been."""
        self.folder = root / file_name_for(run)
        self.contents = Contents()
        self._periods, self._era = periods, 0
        self._changing = threading.Lock()
        self._owner = filelock.FileLock(self.folder / "lock", blocking=False, thread_local=False)
        with ExitStack() as undo:
            undo.callback(self.close)
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._owner.acquire()
                self._open()
            except filelock.Timeout:
                advice = "Close that one first, or give each its own folder."
                raise ConfigError(f"Another keeper or trainer of run {run!r} uses {self.folder}. {advice}") from None
            except OSError as error:
                raise ConfigError(
                    f"Cannot use {error.filename or self.folder} for run {run!r}: {error.strerror}."
                ) from None
            undo.pop_all()

    def close(self) -> None:
        self._owner.release()

    def add_snapshot(self, trees: Sequence[Any], history: pb.History, lineage: bytes, *, is_foldable: bool) -> None:
        label = {"lineage": lineage, "is_foldable": is_foldable, "is_outer": bool(trees[0]["snapshot"]["outer"])}
        self._add(Record.named(self.folder, history, **label).write(trees))

    def add_step(self, step: CommittedStep, *, is_fetched: bool = False) -> None:
        """It need not follow from the head: the steps or the snapshot before it may come later."""
        history, parent = history_after(step.plan, self.contents.head), step.plan.step.history.id
        record = Record.named(self.folder, history, parent=parent, is_scaled=step.lr_scale != 1)
        self._add(record.write([{"step": step.as_tree()}]), may_be_outdated=not is_fetched)

    def enter_era(self, era: int) -> None:
        """The head counts as of this era, until the store is closed."""
        if era > self.contents.head.era:
            self.abandon(lambda _: False, era)

    def abandon(self, is_given_up: Callable[[pb.History], bool], era: int = 0) -> Path | None:
        """Moves records to a folder of their own, and returns that. From now on the store is in `era`."""
        with self._changing:
            self._era, folder = max(self._era, era), None
            records = self.contents.records
            try:
                if given_up := [record for record in records if is_given_up(record.history)]:
                    folder = self._new_abandoned_folder(given_up[-1].history.step)
                    for record in reversed(given_up):
                        record.path.replace(folder / record.path.name)
                    sync_folder(self.folder)
            finally:
                self.contents = Contents([record for record in records if record.path.exists()], self._era)
            return folder

    def set_aside(self, damage: Damaged) -> None:
        with self._changing:
            if damage.record in self.contents.records:  # else it was deleted or replaced just as it was to be read
                self.contents = Contents(set(self.contents.records) - {damage.record}, self._era)
                self._rename_damaged(damage)

    def make_room(self) -> None:
        """For a full disk. It gives up the older half of what the head does not need."""
        with self._changing:
            needed = set(self.contents.chain)
            spare = [record for record in self.contents.records if record not in needed]
            self._delete(spare[: (len(spare) + 1) // 2])

    def _open(self) -> None:
        records, damage = [], []
        for path in sorted(self.folder.iterdir()):
            try:
                if path.suffix in SUFFIXES and not path.name.startswith("."):  # macOS adds such files to copies
                    records.append(Record.open(path))
                elif path.suffix == DRAFT_SUFFIX:
                    path.unlink()
            except Damaged as error:
                damage.append(error)
        verified: set[Record] = set()
        while unread := [record for record in Contents(records).chain if record not in verified]:
            try:
                for record in unread:
                    record.verify()
                    verified.add(record)
            except Damaged as error:
                damage.append(error)
                records.remove(error.record)
        self.contents = Contents(records)
        lost = [str(error) for error in damage if error.record.path.suffix == ".snapshot"]
        lost += [f"{path} is damaged" for path in self.folder.glob("*.snapshot.damaged")]
        if lost and not self.contents.chain:
            advice = "Put back a copy of it, or move the folder away to go on without it."
            raise ConfigError(f"{lost[0]}, and there is no other snapshot. {advice}")
        for each in damage:
            self._rename_damaged(each)

    def _add(self, record: Record, *, may_be_outdated: bool = False) -> None:
        with self._changing:
            others = [other for other in self.contents.records if other.path != record.path]
            if may_be_outdated and record.history.era < self._era:  # it was being written when the run went back
                self.contents = Contents(others, self._era)
                self._delete([record])
            else:
                self.contents = Contents([*others, record], self._era)
                self._delete(surplus(self.contents, self._periods))

    def _delete(self, records: Iterable[Record]) -> None:
        deleted = set()
        for record in records:
            with suppress(PermissionError):  # Windows keeps a file that a newcomer is being sent
                record.path.unlink(missing_ok=True)
                deleted.add(record)
        if deleted:
            self.contents = Contents([record for record in self.contents.records if record not in deleted], self._era)

    def _rename_damaged(self, damage: Damaged) -> None:
        logger.warning("%s. It is set aside, and the other files reach step %d.", damage, self.contents.head.step)
        with suppress(OSError):  # then the next start finds it again
            damage.record.path.replace(f"{damage.record.path}.damaged")

    def _new_abandoned_folder(self, step: int) -> Path:
        parent = self.folder / "abandoned"
        folder = parent / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-step-{step}"
        folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(path for path in parent.glob("*-step-*") if path != folder)[: 1 - _ABANDONED_KEPT]:
            shutil.rmtree(old)
        return folder
