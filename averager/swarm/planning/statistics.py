"""What a leader counts for status. No decision depends on it."""

import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from averager.swarm.links.shares import fractions_of
from averager.swarm.state import Clock
from averager.swarm.state.rhythm import Rhythm
from averager.wire import pb
from averager.wire.phases import is_first, is_last
from averager.wire.vector import length_of

_SHARES_SHOWN_SECONDS = 60.0
_LOST_SHOWN_SECONDS, _LOST_SHOWN = 600.0, 64
_SHORTEST_FADING_SECONDS = 10.0


@dataclass(slots=True)
class RunCounts:
    rhythm: Rhythm  # of its largest rounds
    able_since: float = math.inf  # since when it has had enough trainers, and no pause
    rounds: int = 0
    last_round_seconds: float = 0.0
    awaited_seconds: dict[str, float] = field(default_factory=dict)  # by trainer
    recently_awaited: dict[str, tuple[float, float]] = field(default_factory=dict)  # seconds, and as of when
    counted_at: dict[str, float] = field(default_factory=dict)  # by trainer: last, or else when it came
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
        self._lost: deque[tuple[str, str, float]] = deque(maxlen=_LOST_SHOWN)  # a run, a name and when

    def keep_only(self, runs: dict[str, set[str]]) -> None:
        """Takes each run's trainers."""
        self.runs = {name: self.runs.get(name) or RunCounts(Rhythm(self._clock)) for name in runs}
        for name, counts in self.runs.items():
            counts.counted_at = {trainer: counts.counted_at.get(trainer, self._clock.now) for trainer in runs[name]}
            for by_trainer in counts.awaited_seconds, counts.recently_awaited, counts.clipped_rounds:
                for gone in by_trainer.keys() - runs[name]:
                    del by_trainer[gone]

    def note_able(self, run: str, is_able: bool) -> None:
        counts = self.runs[run]
        counts.able_since = min(counts.able_since, self._clock.now) if is_able else math.inf

    def awaited(self, run: str, trainers: Iterable[str], seconds: float) -> None:
        counts = self.runs[run]
        for trainer in trainers:
            counts.awaited_seconds[trainer] = counts.awaited_seconds.get(trainer, 0.0) + seconds
            counts.recently_awaited[trainer] = self.recently_awaited_seconds(run, trainer) + seconds, self._clock.now

    def recently_awaited_seconds(self, run: str, trainer: str) -> float:
        """It fades over a few rounds."""
        counts = self.runs[run]
        seconds, at = counts.recently_awaited.get(trainer, (0.0, 0.0))
        fading_seconds = max(2 * counts.rhythm.usual_seconds, _SHORTEST_FADING_SECONDS)
        return seconds * math.exp((at - self._clock.now) / fading_seconds)

    def lost(self, run: str, name: str) -> None:
        self._lost.append((run, name, self._clock.now))

    def lately_lost(self, run: str) -> dict[str, float]:
        """How many seconds ago, by name."""
        ages = {name: self._clock.now - at for its_run, name, at in self._lost if its_run == run}
        return {name: age for name, age in ages.items() if age < _LOST_SHOWN_SECONDS}

    def planned(self, plan: pb.Plan) -> None:
        if is_first(plan.phase) and not all(contribution.failures for contribution in plan.contributions):
            self.runs[plan.run].planned_at[plan.key] = self._clock.now

    def committed(self, plan: pb.Plan) -> None:
        now, counts = self._clock.now, self.runs.get(plan.run)
        if counts is None or not is_last(plan.phase):
            return
        counts.rounds += 1
        counts.counted_at.update((c.trainer, now) for c in plan.contributions if c.weight)
        if plan.reduction == pb.REDUCTION_CLIPPED:
            counts.clipped_rounds.update(c.trainer for c in plan.contributions if c.clipped)
        if (planned_at := counts.planned_at.pop(plan.key, None)) is not None:
            counts.last_round_seconds = now - planned_at
        values = length_of(plan.shares)
        is_main = values >= counts.largest_values or plan.step.fragments  # not a loss that is averaged on another key
        if is_main:
            counts.rhythm.beat()
            counts.largest_values, counts.clipped = values, {c.trainer for c in plan.contributions if c.clipped}
        if values >= self._shares_values or now > self._shares_at + _SHARES_SHOWN_SECONDS:
            self.shares = fractions_of(plan.shares)
            self._shares_values, self._shares_at = values, now
