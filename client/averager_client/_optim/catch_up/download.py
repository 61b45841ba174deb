"""One donor's answer, as the asker reads it."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

from averager.replica.answers import read_answer
from averager.replica.documents import Reader
from averager.replica.replica import Tree
from averager.wire import pb
from averager_client._link import background
from averager_client._link.waiting import Deadline
from averager_client._rounds.context import TrainerContext

logger = logging.getLogger("averager")

_PROGRESS_SECONDS = 3.0


class Download:
    def __init__(
        self, trainer: TrainerContext, request: pb.StateRequest, largest_bytes: int, check: Callable[[Tree], object]
    ) -> None:
        """`check` sees a snapshot before its tensors have values, and raises `MismatchError` if it does not fit."""
        self._check = check
        request.ticket = secrets.token_hex(16)
        self._donor = request.donor.name
        self._timeout_seconds = trainer.timeout_seconds
        self._deadline = Deadline(trainer.timeout_seconds)
        self._reader = Reader(self._more, largest_bytes)
        self._shown_at = time.monotonic()
        self._is_in_line = True  # until the first byte: a donor sends few snapshots at once, and keep-alives meanwhile
        self._pipe = trainer.link.request_state(request)

    def documents(self) -> Iterator[dict[str, Any]]:
        return read_answer(self._reader, self._check)

    def close(self) -> None:
        background.soon(self._pipe.close)

    def _more(self) -> list[bytes]:
        pieces = self._deadline.run(self._pipe.get(), lambda: f"catching up from {self._donor!r}, which sends nothing")
        self._is_in_line &= not any(pieces)
        if self._is_in_line or any(pieces):
            self._deadline = Deadline(self._timeout_seconds)  # only a download that stands still times out
        if time.monotonic() > self._shown_at + _PROGRESS_SECONDS:
            self._shown_at = time.monotonic()
            # As a warning, which shows without any set-up: the training loop stands still meanwhile.
            logger.warning("Catching up from %r: %s.", self._donor, self._progress())
        return pieces

    def _progress(self) -> str:
        if self._is_in_line:
            return "waiting in line, while it serves other trainers or copies its model"
        done, size = self._reader.read_bytes / 1e6, self._reader.size_bytes / 1e6
        return f"{min(done, size):.1f} of {size:.1f} MB"
