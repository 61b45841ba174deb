"""A donor's answer, as the asker reads it.

It is a sequence of documents: {"snapshot": …} if replay will not do, then {"step": …} for each later step, those
taken meanwhile included, and {"end": true}. If the donor fails, the last is {"failure": its cause}.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from averager.errors import DonorFailed, NonFiniteError, ProtocolError, Unsendable
from averager.replica.documents import Reader
from averager.text import printable

_LONGEST_CAUSE = 1000
_PARTS_OF_WEIGHTS = "history", "weights", "buffers", "names", "drifted"


def read_answer(reader: Reader, preview: Callable[[dict[str, Any]], object]) -> Iterator[dict[str, Any]]:
    """Each document is whole and matches its hash. Raises `ProtocolError` if the answer breaks off.

    `preview` sees a snapshot before its tensors have values, as in `Reader.read`.
    """

    def preview_snapshot(document: Any) -> None:
        if isinstance(document, dict) and "snapshot" in document:
            with checking():
                preview(document["snapshot"])

    while True:
        document = reader.read(preview_snapshot)
        if not isinstance(document, dict):
            raise ProtocolError("a document is not a dictionary")
        if "failure" in document:
            cause = printable(str(document["failure"])[:_LONGEST_CAUSE])
            raise Unsendable(cause) if document.get("unsendable") else DonorFailed(cause)
        if "end" in document:
            return
        yield document


def keep_only_weights(snapshot: dict[str, Any]) -> None:
    """Leaves what answers a request with `weights_only`."""
    for part in snapshot.keys() - _PARTS_OF_WEIGHTS:
        del snapshot[part]


@contextmanager
def checking() -> Iterator[None]:
    """For code that reads a document, which may have any form."""
    try:
        yield
    except NonFiniteError as error:  # asking this donor again will not help
        raise DonorFailed(str(error).partition(", and")[0]) from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ProtocolError(f"a document is malformed: {type(error).__name__}: {error}") from None
