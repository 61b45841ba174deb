"""The link speeds that shares are made for.

A speed is one that the link has been seen to reach, so it is a lower bound. Rounds with shares made for such
bounds only ever confirm them, which is why noise moves no share. To learn more, a trial gives some links more
than they are known to carry. Their bounds rise if the round bears that out, and the trial is forgotten if not.
"""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from averager.swarm.links.evidence import Evidence
from averager.swarm.links.probing import Schedule, Trial
from averager.wire import pb

_ASSUMED_MBPS = 100.0
_SHORTEST_TELLING_SECONDS = 0.2  # a shorter attempt is mostly latency, and so is a smaller one
_SMALLEST_TELLING_MEGABITS = 1.0
_STALE_SECONDS = 60.0
_UNCHANGED = 1.01
_NOISE = 1.05
_HARMLESS = 1.08
_CHANGE = 1.2


@dataclass(slots=True)
class _Bound:
    mbps: float
    seen_at: float
    is_incidental: bool  # its peer could not have had a share, so a light load says nothing against it
    hope: float = 1.0  # that it is this many times faster by now


class Speeds:
    def __init__(self) -> None:
        self.saturated: frozenset[str] = frozenset()
        self._bounds: dict[str, _Bound] = {}
        self._schedule = Schedule()
        self._trial: Trial | None = None
        self._changed_at = 0.0
        self._largest_megabits = self._largest_at = 0.0

    def measured_mbps(self, peer: str) -> float:
        """0 without evidence."""
        return self._bounds[peer].mbps if peer in self._bounds else 0.0

    def assumed_mbps(self, peers: Collection[pb.PeerInfo]) -> dict[str, float]:
        """A peer's hint counts until it is measured. With neither, it is taken to be like those that are."""
        bounds = {peer.id: self._bounds.get(peer.id) for peer in peers}
        measured = {
            peer: bound.mbps * bound.hope for peer, bound in bounds.items() if bound and not bound.is_incidental
        }
        usual = statistics.median(measured.values()) if measured else _ASSUMED_MBPS
        speeds = {peer.id: measured.get(peer.id) or peer.bandwidth_mbps or usual for peer in peers}
        return self._trial.applied_to(speeds) if self._trial else speeds

    def observe(self, evidence: Evidence) -> None:
        if evidence.began_at < self._changed_at:
            return  # it was planned for other speeds
        self.keep_only([p for p, bound in self._bounds.items() if not (bound.is_incidental and p in evidence.eligible)])
        known = {peer: self.measured_mbps(peer) for peer in evidence.fractions}
        if not self._is_telling(evidence):
            if evidence.megabits >= self._largest_megabits:
                self._trial = None  # there is nothing to judge it by
            return
        if self._trial and all(known.values()):
            self._trial = self._judge(self._trial, evidence, known)
        else:
            self._trial = self._take_in(evidence, known)
        self._changed_at = evidence.ended_at

    def keep_only(self, peers: Collection[str]) -> None:
        self._bounds = {peer: bound for peer, bound in self._bounds.items() if peer in peers}

    def _is_telling(self, evidence: Evidence) -> bool:
        """Only the largest rounds are compared, since latency is a greater part of the others."""
        now = evidence.ended_at
        if evidence.megabits >= self._largest_megabits or now > self._largest_at + _STALE_SECONDS:
            self._largest_megabits, self._largest_at = evidence.megabits, now
        is_large = evidence.megabits >= max(self._largest_megabits / 2, _SMALLEST_TELLING_MEGABITS)
        return is_large and evidence.seconds >= _SHORTEST_TELLING_SECONDS and len(evidence.contributors) > 1

    def _judge(self, trial: Trial, evidence: Evidence, known: Mapping[str, float]) -> Trial | None:
        """It holds if the round was quicker than usual, or asked more of some link and was as quick as hoped."""
        usual, hoped = evidence.best_seconds_at(known), evidence.seconds_at(trial.applied_to(known))
        at_bounds, seconds = evidence.seconds_at(known), evidence.seconds
        if seconds >= usual / _NOISE and at_bounds <= _UNCHANGED * usual:
            return None  # it has asked no more of any link
        # Links are often alike, so levelling has only to do no harm.
        if seconds < (_HARMLESS * usual if trial.is_levelling else max(usual / _NOISE, _NOISE * hoped)):
            self._raise_bounds(evidence, afresh=True)
            return trial.bolder(evidence)
        return trial.humbler(at_bounds / seconds)

    def _take_in(self, evidence: Evidence, known: Mapping[str, float]) -> Trial | None:
        slowness = evidence.seconds / evidence.seconds_at(known) if all(known.values()) else math.inf
        self._raise_bounds(evidence, afresh=slowness >= _CHANGE)  # some bound no longer holds, and who knows whose
        self._doubt_stale_bounds(evidence.ended_at)
        return self._schedule.next_trial(evidence, is_news=not 1 / _CHANGE < slowness < _CHANGE)

    def _raise_bounds(self, evidence: Evidence, *, afresh: bool) -> None:
        self.saturated = evidence.pacing
        for peer, mbps in evidence.rates_mbps.items():
            before = self._bounds.get(peer, _Bound(0.0, 0.0, is_incidental=True))
            is_incidental = before.is_incidental and peer not in evidence.eligible
            self._bounds[peer] = _Bound(mbps if afresh else max(mbps, before.mbps), evidence.ended_at, is_incidental)

    def _doubt_stale_bounds(self, now: float) -> None:
        """A peer with neither trainers nor a share yields no evidence, so hope grows until it has one."""
        for bound in [bound for bound in self._bounds.values() if now > bound.seen_at + _STALE_SECONDS]:
            usual = statistics.median(other.mbps for other in self._bounds.values())
            bound.hope, bound.seen_at = max(min(2 * bound.hope, usual / bound.mbps), 1.0), now
