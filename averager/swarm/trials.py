"""Which links to try at a higher speed, and when. A trial that fails slows one round, so failures back off."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from averager.swarm.evidence import Evidence

_BOLD, _GENTLE = 2.0, 1.4  # how much faster links are tried: with a reason, and without
_WORTH_TRYING = 1.15
_LEAST_DOUBT = 2
_SHORTEST_PAUSE = 8
_LONGEST_PAUSE = 64
_TURNS_A_DOUBLING = 4


@dataclass(frozen=True, slots=True)
class Trial:
    peers: frozenset[str]
    boost: float
    ceiling_mbps: float = math.inf
    is_retry: bool = False

    def applied_to(self, speeds: Mapping[str, float]) -> dict[str, float]:
        tried = {peer: min(speeds[peer] * self.boost, self.ceiling_mbps) for peer in self.peers & speeds.keys()}
        return {peer: max(mbps, tried.get(peer, 0.0)) for peer, mbps in speeds.items()}

    def bolder(self) -> "Trial | None":
        return None if self.is_retry else replace(self, boost=self.boost * _GENTLE)

    def humbler(self, reached: float) -> "Trial | None":
        """Links that were asked too much have shown what they can do: `reached` times their bounds."""
        is_promising = not self.is_retry and _WORTH_TRYING < reached < self.boost
        return replace(self, boost=reached, is_retry=True) if is_promising else None


class Schedule:
    """It is told of every attempt that was no trial, and counts its time in those."""

    def __init__(self) -> None:
        self._spared: frozenset[str] = frozenset()
        self._streak = 0  # of attempts that spared just those peers
        self._doubt = _LEAST_DOUBT  # the streak that is worth a trial
        self._hunches: list[Trial] = []
        self._quiet = 0  # attempts since the last turn
        self._turns = 0

    def next_trial(self, evidence: Evidence, *, is_news: bool) -> Trial | None:
        """After news, one more attempt has to show what is usual now."""
        self._streak = self._streak + 1 if evidence.spared == self._spared else 1
        self._spared = evidence.spared
        self._quiet += 1
        if is_news:
            self._hunches, self._doubt = _hunches(evidence), _LEAST_DOUBT
            return None
        is_settled = self._spared and not any(evidence.fractions[peer] for peer in evidence.pacing)
        if is_settled and self._quiet < _LONGEST_PAUSE:
            return None  # the slowest links have no share left to lose
        if self._spared and self._streak >= self._doubt:
            self._streak, self._doubt = 0, min(2 * self._doubt, _LONGEST_PAUSE)
            return Trial(self._spared, _BOLD)
        if self._hunches:
            return self._hunches.pop()
        if self._quiet < min(_SHORTEST_PAUSE << self._turns // _TURNS_A_DOUBLING, _LONGEST_PAUSE):
            return None
        line = [*_hunches(evidence), *(Trial(frozenset([peer]), _GENTLE) for peer in sorted(evidence.fractions))]
        self._quiet, self._turns = 0, self._turns + 1
        return line[(self._turns - 1) % len(line)]


def _hunches(evidence: Evidence) -> list[Trial]:
    """That the trainers' links are alike after all, and that peers without trainers have fast ones."""
    rates, contributors = evidence.rates_mbps, evidence.contributors
    fastest = max(rates[peer] for peer in contributors)
    slower = frozenset(peer for peer in contributors if rates[peer] * _WORTH_TRYING < fastest)
    helpers = frozenset(rates) - contributors
    return [trial for trial in (Trial(slower, _BOLD, fastest), Trial(helpers, _BOLD)) if trial.peers]
