"""Moves a replica on by a step or a snapshot, and keeps its journal in line. The caller holds `work.changing()`.

- The journal holds consecutive steps up to the replica's history, or nothing.
- A replica that fails halfway gives up its history, so that equal ids still mean equal state.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from averager.compression.compressors.base import Payload
from averager.replica.journal import Journal
from averager.replica.steps import CommittedStep
from averager_client._optim.work import Work
from averager_client._rounds.keys import KeyState


class Recorder:
    def __init__(self, work: Work, key: KeyState) -> None:
        self.journal = Journal()
        self._work, self._replica, self._key = work, work.replica, key

    def apply(self, step: CommittedStep, mean: Payload) -> bool:
        """Returns false if the replica turns out to have drifted."""
        shapes = self._replica.buffers.shapes
        with self._disowning_on_failure():
            is_in_step = self._work.apply(step, mean)
        if is_in_step and shapes == self._replica.buffers.shapes:  # only a snapshot can give others new shapes
            self.journal.append(step)
        else:
            self.journal.clear()
        return is_in_step

    def adopt(self, snapshot: Mapping[str, Any]) -> None:
        with self._disowning_on_failure():
            self._work.adopt(snapshot)
        self._key.clear_errors()  # they are gradients of the history that it has left
        self.journal.clear()

    @contextmanager
    def _disowning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._replica.disown_history()
            self._work.forget()
            self.journal.clear()
            raise
