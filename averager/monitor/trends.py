"""The recent past of each run, which the peer keeps so that a fresh page has something to plot."""

from collections import deque
from dataclasses import dataclass, field, replace

from averager.monitor.report import RunReport, StatusReport

KEPT_SECONDS = 1800.0
_MOST_GONE = 6  # runs that are remembered

Points = list[tuple[float, float]]  # (seconds from now, value), the oldest first


@dataclass
class _Past:
    run: RunReport  # as last seen
    seen_at: float
    samples: deque[tuple[float, dict[str, float]]] = field(default_factory=deque)


class Trends:
    def __init__(self) -> None:
        self._pasts: dict[str, _Past] = {}
        self._now = 0.0

    def record(self, report: StatusReport, now: float) -> None:
        self._now = now
        for name, run in report.runs.items():
            before = self._pasts[name].run.rounds if name in self._pasts else None
            past = self._pasts.setdefault(name, _Past(run, now))
            past.run, past.seen_at = run, now
            readings = {"samples_per_second": run.samples_per_second, "trainers": len(run.trainers)}
            if run.last_round_seconds is not None and run.rounds != before:
                readings["round_seconds"] = run.last_round_seconds
            past.samples.append((now, readings))
        gone = sorted(self._pasts.keys() - report.runs.keys(), key=lambda name: -self._pasts[name].seen_at)
        for place, name in enumerate(gone):
            self._pasts[name].samples.append((now, {"samples_per_second": 0.0, "trainers": 0}))
            if place >= _MOST_GONE or self._pasts[name].seen_at < now - KEPT_SECONDS:
                del self._pasts[name]
        for past in self._pasts.values():
            while past.samples[0][0] < now - KEPT_SECONDS:
                past.samples.popleft()

    def with_gone_runs(self, report: StatusReport) -> StatusReport:
        """A run that took no steps is forgotten by its leader at once, and any run by a new one."""
        gone = {name: self._as_ended(past) for name, past in self._pasts.items() if name not in report.runs}
        return replace(report, ended_runs=gone | report.ended_runs)

    def points(self, run: str, reading: str) -> Points:
        samples = self._pasts[run].samples if run in self._pasts else ()
        return [(round(at - self._now, 1), float(f"{own[reading]:.4g}")) for at, own in samples if reading in own]

    def _as_ended(self, past: _Past) -> RunReport:
        idle_seconds = past.run.idle_seconds and past.run.idle_seconds + self._now - past.seen_at
        return replace(past.run, stalled=False, idle_seconds=idle_seconds, trainers=[], lost=[], keepers=[])
