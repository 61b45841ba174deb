"""Moves a replica on by a step or a snapshot, and keeps its journal in line. The caller holds `work.changing()`.

- The journal holds consecutive steps up to the replica's history, or nothing.
- A replica that fails halfway gives up its history, so that equal ids still mean equal state.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from averager.compression.compressors.base import Payload
from averager.replica.journal import Journal
from averager.replica.steps import CommittedStep
from averager.wire.clipping import with_weight
from averager_client._optim.work import Work
from averager_client._rounds.keys import KeyState
from averager_client._rounds.round import Round


class Recorder:
    def __init__(self, work: Work, key: KeyState, trainer_id: str) -> None:
        self.journal = Journal()
        self.unanswered: Round | None = None  # the last one of work that is carried over, until a step follows it
        self._work, self._replica, self._key, self._trainer_id = work, work.replica, key, trainer_id

    def finish(self, round: Round, payload: Payload) -> bool:
        """Returns false if the replica turns out to have drifted."""
        self.unanswered = None
        with self._work.making_way(is_own=True):
            round.write(payload)
            return self._apply(CommittedStep(round.plan, round.means), payload, is_own=True)

    def replay(self, step: CommittedStep, expand: Callable[[], Payload]) -> bool:
        """Likewise, for a step that came from a donor. It may be one whose mean was lost on its way here."""
        round, self.unanswered = self.unanswered, None
        counted = {contribution.trainer for contribution in with_weight(step.plan.contributions)}
        is_own = self._work.is_carried_over and self._trainer_id in counted
        if is_own and round and round.is_in(step.plan):
            round.commit_late(step.plan, step.means)
        elif is_own or self._work.is_loaded:
            self._key.clear_errors()  # an earlier offer may have sent them, or the process that saved them
        # An earlier offer is part of the last, so taking that for counted counts nothing twice.
        with self._work.making_way(is_own=is_own):
            return self._apply(step, expand(), is_own=is_own)

    def adopt(self, snapshot: Mapping[str, Any]) -> None:
        with self._disowning_on_failure():
            self._work.adopt(snapshot)
        self._key.clear_errors()  # they are gradients of the history that it has left
        self.journal.clear()
        self.unanswered = None

    def _apply(self, step: CommittedStep, mean: Payload, *, is_own: bool) -> bool:
        shapes = self._replica.buffers.shapes
        with self._disowning_on_failure():
            is_in_step = self._work.apply(step, mean, is_own=is_own)
        if is_in_step and shapes == self._replica.buffers.shapes:  # only a snapshot can give others new shapes
            self.journal.append(step)
        else:
            self.journal.clear()
        return is_in_step

    @contextmanager
    def _disowning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._replica.disown_history()
            self._work.forget()
            self.journal.clear()
            raise
