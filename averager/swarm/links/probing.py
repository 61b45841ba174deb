"""Which links to try at a higher speed, and when. A trial that fails slows one round, so failures back off."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from averager.swarm.links.evidence import Evidence

_BOLD, _GENTLE = 2.0, 1.4  # how much faster links are tried: with a reason, and without
_WORTH_TRYING = 1.15
_UNEVEN = 1.02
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

    @property
    def is_levelling(self) -> bool:
        return self.ceiling_mbps < math.inf

    def applied_to(self, speeds: Mapping[str, float]) -> dict[str, float]:
        tried = {peer: min(speeds[peer] * self.boost, self.ceiling_mbps) for peer in self.peers & speeds.keys()}
        return {peer: max(mbps, tried.get(peer, 0.0)) for peer, mbps in speeds.items()}

    def bolder(self, evidence: Evidence) -> "Trial | None":
        if self.is_levelling:
            return _levelling(evidence)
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
        """After news, one more attempt has to show what is usual now, unless the same links keep being spared."""
        self._streak = self._streak + 1 if evidence.spared == self._spared else 1
        self._spared = evidence.spared
        self._quiet += 1
        if is_news and not (self._spared and self._streak > _LEAST_DOUBT):
            # Twice over, since TCP itself takes a round to find that a link has recovered.
            self._hunches, self._doubt = 2 * _hunches(evidence), _LEAST_DOUBT
            return None
        is_settled = self._spared and not any(evidence.fractions[peer] for peer in evidence.pacing)
        if is_settled and self._quiet < _LONGEST_PAUSE:
            return None  # the slowest links have no share left to lose
        if self._spared and self._streak >= self._doubt and not is_settled:
            self._streak, self._doubt = 0, min(2 * self._doubt, _LONGEST_PAUSE)
            return Trial(self._spared, _BOLD)
        if self._hunches:
            return self._hunches.pop()
        if self._quiet < min(_SHORTEST_PAUSE << self._turns // _TURNS_A_DOUBLING, _LONGEST_PAUSE):
            return None
        turn, self._quiet, self._turns = self._turns, 0, self._turns + 1
        hunches, line = _hunches(evidence), sorted(evidence.fractions)
        if hunches and (turn % 2 == 0 or is_settled):
            return hunches[turn // 2 % len(hunches)]
        return Trial(frozenset([line[(turn // 2 if hunches else turn) % len(line)]]), _GENTLE)


def _hunches(evidence: Evidence) -> list[Trial]:
    """That the trainers' links are alike after all; that they are faster than thought; that helpers' are."""
    contributors, helpers = evidence.contributors, frozenset(evidence.fractions) - evidence.contributors
    hunches = [levelling] if (levelling := _levelling(evidence)) else []
    if helpers:
        hunches.append(Trial(contributors, _BOLD))
    if helpers and any(evidence.fractions[peer] for peer in contributors):
        hunches.append(Trial(helpers, _BOLD))
    return hunches


def _levelling(evidence: Evidence) -> Trial | None:
    rates = {peer: mbps for peer, mbps in evidence.rates_mbps.items() if peer in evidence.contributors}
    fastest = max(rates.values())
    slower = frozenset(peer for peer, mbps in rates.items() if mbps * _UNEVEN < fastest)
    return Trial(slower, _BOLD, fastest) if slower else None
