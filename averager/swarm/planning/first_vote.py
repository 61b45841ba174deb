"""A run starts from the weights that most of its trainers hold. Nobody gives up its own while that may change."""

from averager import limits
from averager.swarm.membership.runs import Run
from averager.swarm.planning.ranking import Ranking, votes_of
from averager.swarm.state import Clock


class FirstVote:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._opened_at: dict[str, float] = {}  # by run
        self.losers: dict[str, list[bytes]] = {}  # by run: the ids that lost, so that latecomers with them are told

    def why_open(self, run: Run, ranking: Ranking) -> str:
        """Empty once the vote is decided, or `patience` after trainers first disagreed."""
        if len(votes := _first_votes(ranking)) < 2:
            self._opened_at.pop(run.name, None)
            return ""
        opened_at = self._opened_at.setdefault(run.name, self._clock.now)
        self.losers[run.name] = [history_id for history_id, _ in votes[1:]]
        for by_run in self._opened_at, self.losers:
            if len(by_run) > limits.RUNS:
                del by_run[next(iter(by_run))]
        unheard = sum(not (entry.replica.lineage or entry.trainer.paused) for entry in run.entries)
        absent = max(run.min_trainers - len(run.entries), 0)
        (_, most), (_, next_most), *_ = votes
        if next_most + unheard + absent <= most or self._clock.reached(opened_at + run.patience_seconds):
            return ""
        return f"the trainers start from different weights, and wait up to {run.patience_seconds:g} s for a majority"


def _first_votes(ranking: Ranking) -> list[tuple[bytes, int]]:
    """None are cast once a step has been taken."""
    if (foremost := ranking.foremost) is None or foremost.history.step:
        return []
    lineage = foremost.replica.lineage
    return votes_of(
        [entry for entry in ranking.trainers if entry.replica.lineage == lineage and not entry.history.step]
    )
