"""A keeper's files, as seen from outside while it works on them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from averager.store import Contents, Damaged, Record
from averager.store.records import SUFFIXES


@dataclass(frozen=True)
class Folder:
    """The state directory of a server that keeps one run. Any file may be deleted just as it is looked at."""

    path: Path

    @property
    def saved_step(self) -> int:
        """The one that a restart would open at."""
        return self.contents().head.step

    @property
    def snapshot_step(self) -> int:
        return max(
            (int(path.name.partition("-")[0]) for path in self._files() if path.suffix == ".snapshot"), default=0
        )

    @property
    def size_bytes(self) -> int:
        """Files that are being written count too."""
        total = 0
        for path in self._files():
            with suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def contents(self) -> Contents:
        records = []
        for path in self._files():
            with suppress(Damaged):
                records += [Record.open(path)] if path.suffix in SUFFIXES else []
        return Contents(records)

    def _files(self) -> list[Path]:
        return list(self.path.glob("runs/*/*"))
