"""What a leader counts for status. No decision depends on it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from averager.swarm.links.shares import fractions_of
from averager.swarm.state import Clock
from averager.wire import pb
from averager.wire.phases import is_first, is_last
from averager.wire.vector import length_of

_SHARES_SHOWN_SECONDS = 60.0


@dataclass(slots=True)
class RunCounts:
    rounds: int = 0
    last_round_seconds: float = 0.0
    awaited_seconds: dict[str, float] = field(default_factory=dict)  # by trainer
    clipped_rounds: Counter[str] = field(default_factory=Counter)  # by trainer
    clipped: set[str] = field(default_factory=set)  # in the last of its largest rounds
    largest_values: int = 0
    planned_at: dict[str, float] = field(default_factory=dict)  # of the rounds under way, by key


class Statistics:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.runs: dict[str, RunCounts] = {}
        self.shares: dict[str, float] = {}
        self._shares_values = 0
        self._shares_at = 0.0

    def keep_only(self, runs: dict[str, set[str]]) -> None:
        """Takes each run's trainers."""
        self.runs = {name: self.runs.get(name) or RunCounts() for name in runs}
        for name, counts in self.runs.items():
            for by_trainer in counts.awaited_seconds, counts.clipped_rounds:
                for gone in by_trainer.keys() - runs[name]:
                    del by_trainer[gone]

    def awaited(self, run: str, trainers: Iterable[str], seconds: float) -> None:
        totals = self.runs[run].awaited_seconds
        for trainer in trainers:
            totals[trainer] = totals.get(trainer, 0.0) + seconds

    def planned(self, plan: pb.Plan) -> None:
        if is_first(plan.phase) and not all(contribution.failures for contribution in plan.contributions):
            self.runs[plan.run].planned_at[plan.key] = self._clock.now

    def committed(self, plan: pb.Plan) -> None:
        now, counts = self._clock.now, self.runs.get(plan.run)
        if counts is None or not is_last(plan.phase):
            return
        counts.rounds += 1
        if plan.reduction == pb.REDUCTION_CLIPPED:
            counts.clipped_rounds.update(c.trainer for c in plan.contributions if c.clipped)
        if (planned_at := counts.planned_at.pop(plan.key, None)) is not None:
            counts.last_round_seconds = now - planned_at
        values = length_of(plan.shares)
        if values >= counts.largest_values:  # the gradients, not a loss that is averaged on another key
            counts.largest_values, counts.clipped = values, {c.trainer for c in plan.contributions if c.clipped}
        if values >= self._shares_values or now > self._shares_at + _SHARES_SHOWN_SECONDS:
            self.shares = fractions_of(plan.shares)
            self._shares_values, self._shares_at = values, now
