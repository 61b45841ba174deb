"""The recent past, which the peer keeps so that a fresh page has something to plot."""

from collections import deque
from dataclasses import dataclass

from averager.monitor.report import StatusReport
from averager.text import printable

KEPT_SECONDS = 1800.0
_MOST_RUNS = 6  # as many as a plot has colours

Readings = dict[str, dict[str, float | None]]  # by plot, and then by series


@dataclass(frozen=True)
class Series:
    name: str
    points: list[tuple[float, float]]  # (seconds ago, value), the oldest first


class Trends:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, Readings]] = deque()
        self._rounds: dict[str, int] = {}

    def record(self, report: StatusReport, now: float) -> None:
        # A run that is only kept has nothing to plot, and must not take the place of one that trains.
        runs = [(name, run) for name, run in report.runs.items() if run.trainers]
        readings: Readings = {
            "round_seconds": {name: r.last_round_seconds for name, r in runs if r.rounds != self._rounds.get(name)},
            "samples_per_second": {name: run.samples_per_second for name, run in runs},
            "members": {"trainers": len(report.trainers), "peers": len(report.peers)},
        }
        self._rounds = {name: run.rounds for name, run in runs}
        self._samples.append((now, readings))
        while self._samples[0][0] < now - KEPT_SECONDS:
            self._samples.popleft()

    def plots(self) -> dict[str, list[Series]]:
        latest_first = dict.fromkeys(run for _, past in reversed(self._samples) for run in past["samples_per_second"])
        runs = sorted(list(latest_first)[:_MOST_RUNS])
        return {
            "round_seconds": [self._series("round_seconds", run) for run in runs],
            "samples_per_second": [self._series("samples_per_second", run, default=0.0) for run in runs],
            "members": [self._series("members", name) for name in ("trainers", "peers")],
        }

    def _series(self, plot: str, name: str, default: float | None = None) -> Series:
        values = ((self._samples[-1][0] - at, readings[plot].get(name, default)) for at, readings in self._samples)
        return Series(printable(name), [(round(age, 1), float(f"{v:.4g}")) for age, v in values if v is not None])
