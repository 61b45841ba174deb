"""One file of a store: a small document that labels it, and then a snapshot or a step, just as a donor sends it.

A file appears whole, and never changes. Every byte of it is under a hash.
"""

import errno
import hashlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

from averager.errors import AveragerError, ConfigError, ProtocolError
from averager.files import writing_whole
from averager.replica.documents import HASH_BYTES, Document, Reader, Span
from averager.replica.histories import history_as_tree, history_from_tree
from averager.wire import pb

FORMAT = "averager.store"
VERSION = 1
SUFFIXES = ".snapshot", ".step"

_PIECE_BYTES = 2**20
_LABEL_BYTES = 4096  # at the most
_FAULTS_OF_A_FILE = errno.EIO, errno.EBADMSG, errno.ENOENT, errno.EISDIR


class Damaged(AveragerError):
    """A file cannot be read, or is not as it was written."""

    def __init__(self, record: "Record", cause: object) -> None:
        super().__init__(f"{record.path} is damaged: {cause}")
        self.record = record


@dataclass(frozen=True, eq=False)
class Record:
    path: Path
    history: pb.History  # that it leads to
    parent: bytes = b""  # of a step: the id of the history before it
    lineage: bytes = b""  # of a snapshot
    is_foldable: bool = False  # of a snapshot: whether steps can be applied to it without the model's code
    is_outer: bool = False  # of a snapshot: whether its steps are DiLoCo's
    saved_at: float = 0.0
    bounds: Sequence[int] = ()  # where each document after the label starts, and where the last one ends
    is_scaled: bool = False  # of a step: whether the organiser has scaled its learning rate

    @property
    def size_bytes(self) -> int:
        return self.bounds[-1]

    @classmethod
    def named(cls, folder: Path, history: pb.History, **label: Any) -> Self:
        """One that has yet to be written."""
        suffix = ".step" if label.get("parent") else ".snapshot"
        return cls(folder / f"{history.step:012d}-{history.id.hex()[:16]}{suffix}", history, **label)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Reads only the label."""
        with _reading(cls(path, pb.History())), path.open("rb") as file:
            reader = Reader(_pieces_of(file, _LABEL_BYTES), _LABEL_BYTES)
            label = reader.read()
            if label["format"] != FORMAT:
                raise ValueError("it is of another format")
            if label["version"] != VERSION:
                versions = f"version {label['version']!r} of the format, and this release reads {VERSION}"
                raise ConfigError(f"{path} has {versions}. Upgrade Averager.")
            bounds = list(itertools.accumulate(label["sizes"], initial=reader.read_bytes))
            if bounds[-1] != (size := path.stat().st_size):
                raise ValueError(f"it has {size:,} of its {bounds[-1]:,} bytes")
            parent, lineage = bytes.fromhex(label["parent"]), bytes.fromhex(label["lineage"])
            history = history_from_tree(label["history"])
            record = cls(path, history, parent, lineage, label["foldable"], label["outer"], label["saved_at"], bounds)
            return replace(record, is_scaled="scaled" in label)

    def write(self, trees: Sequence[Any]) -> Self:
        documents, saved_at = list(map(Document, trees)), time.time()
        sizes = [document.size_bytes + HASH_BYTES for document in documents]
        label = Document(
            {"format": FORMAT, "version": VERSION, "history": history_as_tree(self.history)}
            | {"parent": self.parent.hex(), "lineage": self.lineage.hex(), "foldable": self.is_foldable}
            | {"outer": self.is_outer, "saved_at": saved_at, "sizes": sizes}
            | ({"scaled": True} if self.is_scaled else {})
        )
        with writing_whole(self.path) as draft, draft.open("wb") as file:
            for document in label, *documents:
                file.writelines(document.pieces(_PIECE_BYTES))
        bounds = list(itertools.accumulate(sizes, initial=label.size_bytes + HASH_BYTES))
        return replace(self, saved_at=saved_at, bounds=bounds)

    def read(self) -> list[Any]:
        """Each document's tree."""
        with self._reader() as reader:
            return [reader.read() for _ in self.bounds[1:]]

    def outline(self) -> Any:
        """The first document's tree, with spans for `bytes_in`. The whole file is checked on the way."""
        self.verify()
        with self._reader() as reader:
            return reader.outline()

    def pieces(self, index: int = 0) -> Iterator[bytes]:
        """The bytes of one document. Its hash comes last, and only if it matches."""
        start, stop = self.bounds[index], self.bounds[index + 1] - HASH_BYTES
        with _reading(self), self.path.open("rb") as file:
            file.seek(start)
            digest = hashlib.sha256()
            for first in range(start, stop, _PIECE_BYTES):
                digest.update(piece := file.read(min(stop - first, _PIECE_BYTES)))
                yield piece
            if file.read(HASH_BYTES) != digest.digest():
                raise ValueError("it does not match its hash")
        yield digest.digest()

    def bytes_in(self, spans: Iterable[Span]) -> Iterator[bytes]:
        """Of spans in the `outline`."""
        with _reading(self), self.path.open("rb") as file:
            for span in spans:
                file.seek(self.bounds[0] + span.start)
                for first in range(span.start, span.stop, _PIECE_BYTES):
                    yield file.read(min(span.stop - first, _PIECE_BYTES))

    def verify(self) -> None:
        for index in range(len(self.bounds) - 1):
            for _ in self.pieces(index):
                pass

    @contextmanager
    def _reader(self) -> Iterator[Reader]:
        with _reading(self), self.path.open("rb") as file:
            file.seek(self.bounds[0])
            yield Reader(_pieces_of(file, _PIECE_BYTES), self.size_bytes)


def _pieces_of(file: BinaryIO, piece_bytes: int) -> Callable[[], list[bytes]]:
    def more() -> list[bytes]:
        if not (piece := file.read(piece_bytes)):
            raise ValueError("it is cut short")
        return [piece]

    return more


@contextmanager
def _reading(record: Record) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except OSError as error:
        if error.errno in _FAULTS_OF_A_FILE:
            raise Damaged(record, error.strerror) from None
        raise  # such as too many open files: this one may well be sound
    except (ProtocolError, LookupError, TypeError, ValueError) as error:
        raise Damaged(record, error) from None
