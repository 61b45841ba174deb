"""Using a record without holding all of it in memory."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from averager.replica.documents import Document, Span
from averager.replica.steps import CommittedStep
from averager.replica.trees import leaves
from averager.store.records import Record


def excerpt(record: Record, prune: Callable[[dict[str, Any]], None]) -> Iterator[bytes]:
    """Some of the first document, as a document of its own. `prune` takes entries out of its tree."""
    prune(tree := record.outline())
    spans, digest = [leaf for leaf in leaves(tree) if isinstance(leaf, Span)], hashlib.sha256()
    for piece in itertools.chain([Document(tree).header], record.bytes_in(spans)):
        digest.update(piece)
        yield piece
    yield digest.digest()


def unread_step(record: Record) -> CommittedStep:
    """Its chunks stay in the file."""
    return CommittedStep.from_outline(
        record.outline()["step"], lambda span: memoryview(b"".join(record.bytes_in([span])))
    )
