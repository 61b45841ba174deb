"""The recent past, which the peer keeps so that a fresh page has something to plot."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from averager.monitor.report import Report
from averager.text import printable

KEPT_SECONDS = 1800.0
_MOST_RUNS = 6  # as many as a plot has colours


@dataclass(frozen=True, slots=True)
class _Sample:
    at: float
    peers: int
    trainers: int
    samples_per_second: dict[str, float]  # by run
    round_seconds: dict[str, float]  # of the runs that have had a round since the sample before


@dataclass(frozen=True)
class Series:
    name: str
    points: list[tuple[float, float]]  # (seconds ago, value), the oldest first


class Trends:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque()
        self._rounds: dict[str, int] = {}

    def record(self, report: Report, now: float) -> None:
        round_seconds = {
            name: run.last_round_seconds
            for name, run in report.runs.items()
            if run.last_round_seconds is not None and run.rounds != self._rounds.get(name)
        }
        self._rounds = {name: run.rounds for name, run in report.runs.items()}
        speeds = {name: run.samples_per_second for name, run in report.runs.items()}
        self._samples.append(_Sample(now, len(report.peers), len(report.trainers), speeds, round_seconds))
        while self._samples[0].at < now - KEPT_SECONDS:
            self._samples.popleft()

    def plots(self) -> dict[str, list[Series]]:
        latest_first = dict.fromkeys(run for sample in reversed(self._samples) for run in sample.samples_per_second)
        runs = sorted(list(latest_first)[:_MOST_RUNS])
        return {
            "round_seconds": [self._round_seconds(run) for run in runs],
            "samples_per_second": [self._samples_per_second(run) for run in runs],
            "members": [
                self._series("trainers", lambda sample: sample.trainers),
                self._series("peers", lambda sample: sample.peers),
            ],
        }

    def _round_seconds(self, run: str) -> Series:
        return self._series(run, lambda sample: sample.round_seconds.get(run))

    def _samples_per_second(self, run: str) -> Series:
        return self._series(run, lambda sample: sample.samples_per_second.get(run, 0.0))

    def _series(self, name: str, read: Callable[[_Sample], float | None]) -> Series:
        readings = ((self._samples[-1].at - sample.at, read(sample)) for sample in self._samples)
        points = [(round(age, 1), float(f"{value:.4g}")) for age, value in readings if value is not None]
        return Series(printable(name), points)
