"""The link speeds that shares are made for.

- A speed is one that the link has been seen to reach, so it is a lower bound.
- A round whose shares are made for these bounds can only confirm them, so noise moves no share.
- Bounds rise through probes, which give some links more than they are known to carry. A failed probe changes none.
"""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from averager.swarm.links.evidence import Evidence
from averager.swarm.links.probing import Probe, ProbeSchedule
from averager.wire import pb

_ASSUMED_MBPS = 100.0
_SHORTEST_USEFUL_SECONDS = 0.2  # a shorter attempt is mostly latency, and so is a smaller one
_SMALLEST_USEFUL_MEGABITS = 1.0
_STALE_SECONDS = 60.0
# Ratios of two rounds' times.
_UNCHANGED = 1.01
_NOISE = 1.05
_HARMLESS = 1.08
_CHANGE = 1.2


@dataclass(slots=True)
class _Bound:
    mbps: float
    seen_at: float
    is_incidental: bool  # its peer could not have had a share, so the bound may be far below its speed
    boost: float = 1.0  # it is assumed to be this many times faster by now


class Speeds:
    def __init__(self) -> None:
        self.saturated: frozenset[str] = frozenset()
        self._bounds: dict[str, _Bound] = {}
        self._schedule = ProbeSchedule()
        self._probe: Probe | None = None
        self.changed_at = 0.0
        self._largest_megabits = self._largest_at = 0.0

    def measured_mbps(self, peer: str) -> float:
        """0 without evidence."""
        return self._bounds[peer].mbps if peer in self._bounds else 0.0

    def assumed_mbps(self, peers: Collection[pb.PeerInfo]) -> dict[str, float]:
        """A peer's hint counts until it is measured. With neither, it is taken to be like those that are."""
        bounds = {peer.id: self._bounds.get(peer.id) for peer in peers}
        measured = {
            peer: bound.mbps * bound.boost for peer, bound in bounds.items() if bound and not bound.is_incidental
        }
        usual = statistics.median(measured.values()) if measured else _ASSUMED_MBPS
        speeds = {peer.id: measured.get(peer.id) or peer.bandwidth_mbps or usual for peer in peers}
        return self._probe.applied_to(speeds) if self._probe else speeds

    def observe(self, evidence: Evidence) -> None:
        self.keep_only([p for p, bound in self._bounds.items() if not (bound.is_incidental and p in evidence.eligible)])
        known = {peer: self.measured_mbps(peer) for peer in evidence.fractions}
        if not self._is_informative(evidence):
            if evidence.megabits >= self._largest_megabits:
                self._probe = None  # there is nothing to judge it by
            return
        if self._probe and all(known.values()):
            self._probe = self._judge(self._probe, evidence, known)
        else:
            self._probe = self._update_bounds(evidence, known)
        self.changed_at = evidence.ended_at

    def keep_only(self, peers: Collection[str]) -> None:
        self._bounds = {peer: bound for peer, bound in self._bounds.items() if peer in peers}

    def _is_informative(self, evidence: Evidence) -> bool:
        """Only the largest rounds are compared, since latency is a greater part of the others."""
        now = evidence.ended_at
        if evidence.megabits >= self._largest_megabits or now > self._largest_at + _STALE_SECONDS:
            self._largest_megabits, self._largest_at = evidence.megabits, now
        is_large = evidence.megabits >= max(self._largest_megabits / 2, _SMALLEST_USEFUL_MEGABITS)
        return is_large and evidence.seconds >= _SHORTEST_USEFUL_SECONDS and len(evidence.contributors) > 1

    def _judge(self, probe: Probe, evidence: Evidence, known: Mapping[str, float]) -> Probe | None:
        """A probe succeeds if the round was quicker than usual, or loaded some link more and took as predicted."""
        usual, predicted = evidence.best_seconds_at(known), evidence.seconds_at(probe.applied_to(known))
        at_bounds, seconds = evidence.seconds_at(known), evidence.seconds
        if seconds >= usual / _NOISE and at_bounds <= _UNCHANGED * usual:
            return None  # it has asked no more of any link
        # Links are often alike, so a levelling probe succeeds unless it slows the round.
        if seconds < (_HARMLESS * usual if probe.is_levelling else max(usual / _NOISE, _NOISE * predicted)):
            self._raise_bounds(evidence, replace=True)
            return probe.with_higher_boost(evidence)
        return probe.with_lower_boost(at_bounds / seconds)

    def _update_bounds(self, evidence: Evidence, known: Mapping[str, float]) -> Probe | None:
        slowness = evidence.seconds / evidence.seconds_at(known) if all(known.values()) else math.inf
        self._raise_bounds(evidence, replace=slowness >= _CHANGE)  # some bound is too high now, so all are replaced
        self._boost_stale_bounds(evidence.ended_at)
        return self._schedule.next_probe(evidence, speeds_changed=not 1 / _CHANGE < slowness < _CHANGE)

    def _raise_bounds(self, evidence: Evidence, *, replace: bool) -> None:
        self.saturated = evidence.bottlenecks
        for peer, mbps in evidence.rates_mbps.items():
            before = self._bounds.get(peer, _Bound(0.0, 0.0, is_incidental=True))
            is_incidental = before.is_incidental and peer not in evidence.eligible
            self._bounds[peer] = _Bound(mbps if replace else max(mbps, before.mbps), evidence.ended_at, is_incidental)

    def _boost_stale_bounds(self, now: float) -> None:
        """A peer with neither trainers nor a share yields no evidence, so its boost grows until it has a share."""
        for bound in [bound for bound in self._bounds.values() if now > bound.seen_at + _STALE_SECONDS]:
            usual = statistics.median(other.mbps for other in self._bounds.values())
            bound.boost, bound.seen_at = max(min(2 * bound.boost, usual / bound.mbps), 1.0), now
