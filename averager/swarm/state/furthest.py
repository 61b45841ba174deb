"""How far each run has been seen to come. It only lets trainers be told when steps have been lost."""

from collections.abc import Iterator

from averager import limits
from averager.wire import pb
from averager.wire.history import rank_of


class FurthestHistories:
    def __init__(self) -> None:
        self._by_run: dict[str, pb.Furthest] = {}  # the least recently changed first

    def __iter__(self) -> Iterator[pb.Furthest]:
        return iter(self._by_run.values())

    def of(self, run: str) -> pb.History:
        return self._by_run.get(run, pb.Furthest()).history

    def reach(self, run: str, history: pb.History) -> None:
        if rank_of(history) > rank_of(self.of(run)):
            self.replace(run, history)

    def replace(self, run: str, history: pb.History) -> None:
        """For a committed step. If that is not the furthest, its trainers have been told so."""
        self._by_run.pop(run, None)
        self._by_run[run] = pb.Furthest(run=run, history=history)
        if len(self._by_run) > limits.RUNS:
            del self._by_run[next(iter(self._by_run))]
