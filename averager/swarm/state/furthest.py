"""How far each run has been seen to come. It only lets trainers be told when steps have been lost."""

import copy
from collections.abc import Iterator

from averager import limits
from averager.wire import pb
from averager.wire.history import rank_of

_ORIGINS_A_RUN = 4


class FurthestHistories:
    """One for each origin, since a longer history that can never be a kept run's head must not hide its own."""

    def __init__(self) -> None:
        self._by_run: dict[str, dict[bytes, pb.History]] = {}  # and by origin; the least recently changed first

    def __iter__(self) -> Iterator[pb.Furthest]:
        everything = [pb.Furthest(run=run, history=history) for run in self._by_run for history in self.of(run)]
        return iter(everything[-limits.RUNS :])

    def of(self, run: str) -> list[pb.History]:
        return list(self._by_run.get(run, {}).values())

    def reach(self, run: str, history: pb.History) -> None:
        known = self._by_run.get(run, {})
        if rank_of(history) > rank_of(known.get(history.origin, pb.History())):
            self._set(run, sorted((known | {history.origin: history}).values(), key=rank_of)[-_ORIGINS_A_RUN:])

    def replace(self, run: str, history: pb.History) -> None:
        """For a committed step. If that is not the furthest, its trainers have been told so."""
        self._set(run, [history])

    def _set(self, run: str, histories: list[pb.History]) -> None:
        self._by_run.pop(run, None)
        self._by_run[run] = {history.origin: copy.copy(history) for history in histories}
        if len(self._by_run) > limits.RUNS:
            del self._by_run[next(iter(self._by_run))]
