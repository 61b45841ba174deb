"""Bandwidth probing: which links to plan for at a higher speed than they have shown, and when.

A probe that fails slows one round, so the pauses between probes grow.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from averager.swarm.links.evidence import Evidence

_LARGE_BOOST, _SMALL_BOOST = 2.0, 1.4  # where the evidence suggests a faster link, and for a routine probe
_LEAST_RETRY_BOOST = 1.15
_UNEVEN = 1.02
_SHORTEST_STREAK = 2
_SHORTEST_PAUSE = 8
_LONGEST_PAUSE = 64
_TURNS_A_DOUBLING = 4


@dataclass(frozen=True, slots=True)
class Probe:
    peers: frozenset[str]
    boost: float
    ceiling_mbps: float = math.inf  # set when slower links are raised to the level of the fastest
    is_retry: bool = False

    @property
    def is_levelling(self) -> bool:
        return self.ceiling_mbps < math.inf

    def applied_to(self, speeds: Mapping[str, float]) -> dict[str, float]:
        tried = {peer: min(speeds[peer] * self.boost, self.ceiling_mbps) for peer in self.peers & speeds.keys()}
        return {peer: max(mbps, tried.get(peer, 0.0)) for peer, mbps in speeds.items()}

    def with_higher_boost(self, evidence: Evidence) -> "Probe | None":
        if self.is_levelling:
            return _levelling_probe(evidence)
        return None if self.is_retry else replace(self, boost=self.boost * _SMALL_BOOST)

    def with_lower_boost(self, reached: float) -> "Probe | None":
        """After a failed probe, in which the links reached `reached` times their known speeds."""
        is_promising = not self.is_retry and _LEAST_RETRY_BOOST < reached < self.boost
        return replace(self, boost=reached, is_retry=True) if is_promising else None


class ProbeSchedule:
    """It is told of every attempt that was no probe, and counts time in those."""

    def __init__(self) -> None:
        self._underused: frozenset[str] = frozenset()
        self._streak = 0  # attempts in a row in which just those links were underused
        self._streak_needed = _SHORTEST_STREAK  # before they are probed
        self._candidates: list[Probe] = []
        self._since_turn = 0  # attempts since the last routine probe
        self._turns = 0

    def next_probe(self, evidence: Evidence, *, speeds_changed: bool) -> Probe | None:
        """After a change, one plain attempt first shows the new speeds, unless the same links stay underused."""
        self._streak = self._streak + 1 if evidence.underused == self._underused else 1
        self._underused = evidence.underused
        self._since_turn += 1
        if speeds_changed and not (self._underused and self._streak > _SHORTEST_STREAK):
            # Each is tried twice, since TCP takes a round to find that a link has recovered.
            self._candidates, self._streak_needed = 2 * _candidate_probes(evidence), _SHORTEST_STREAK
            return None
        if (is_settled := evidence.is_settled) and self._since_turn < _LONGEST_PAUSE:
            return None
        if self._underused and self._streak >= self._streak_needed and not is_settled:
            self._streak, self._streak_needed = 0, min(2 * self._streak_needed, _LONGEST_PAUSE)
            return Probe(self._underused, _LARGE_BOOST)
        if self._candidates:
            return self._candidates.pop()
        if self._since_turn < min(_SHORTEST_PAUSE << self._turns // _TURNS_A_DOUBLING, _LONGEST_PAUSE):
            return None
        turn, self._since_turn, self._turns = self._turns, 0, self._turns + 1
        probes, peers = _candidate_probes(evidence), sorted(evidence.fractions)
        if probes and (turn % 2 == 0 or is_settled):
            return probes[turn // 2 % len(probes)]
        return Probe(frozenset([peers[(turn // 2 if probes else turn) % len(peers)]]), _SMALL_BOOST)


def _candidate_probes(evidence: Evidence) -> list[Probe]:
    """Whether the senders' links are all alike, whether they are faster, and whether the other reducers' are."""
    senders, helpers = evidence.senders, frozenset(evidence.fractions) - evidence.senders
    probes = [levelling] if (levelling := _levelling_probe(evidence)) else []
    if helpers:
        probes.append(Probe(senders, _LARGE_BOOST))
    if helpers and any(evidence.fractions[peer] for peer in senders):
        probes.append(Probe(helpers, _LARGE_BOOST))
    return probes


def _levelling_probe(evidence: Evidence) -> Probe | None:
    rates = {peer: mbps for peer, mbps in evidence.rates_mbps.items() if peer in evidence.senders}
    fastest = max(rates.values())
    slower = frozenset(peer for peer, mbps in rates.items() if mbps * _UNEVEN < fastest)
    return Probe(slower, _LARGE_BOOST, fastest) if slower else None
