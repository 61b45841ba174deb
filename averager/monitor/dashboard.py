"""All that the dashboard's page shows, ready to be drawn."""

import itertools
from dataclasses import dataclass
from typing import Any

from averager.monitor.answers import figure, main_metric
from averager.monitor.overview import overview_of
from averager.monitor.report import RunReport, StatusReport
from averager.monitor.trends import Points, Trends
from averager.text import duration, printable

_RUNS_PLOTTED = 6


@dataclass(frozen=True)
class Plot:
    title: str
    latest: str
    kind: str  # "metric" against steps; or against time "rate", "seconds" or "count"
    points: Points


def dashboard_of(report: StatusReport, trends: Trends, *, is_insecure: bool) -> dict[str, Any]:
    report = trends.with_gone_runs(report)
    overview, runs = overview_of(report, is_insecure=is_insecure), report.runs | report.ended_runs
    plots = {name: _plots_of(name, runs[name], trends) for name in itertools.islice(overview.runs, _RUNS_PLOTTED)}
    shown = [vars(run) | {"key": ascii(name), "plots": plots.get(name, [])} for name, run in overview.runs.items()]
    return vars(overview) | {"runs": shown, "pulse": _pulse_of(report)}


def _plots_of(name: str, run: RunReport, trends: Trends) -> list[Plot]:
    """The first two go with the first two answers."""
    main = main_metric(run)
    round_time = "-" if run.last_round_seconds is None else duration(run.last_round_seconds)
    return [
        _curve_of(main or "", run),
        Plot("Samples a second", "", "rate", trends.points(name, "samples_per_second")),
        *(_curve_of(other, run) for other in run.curves if other != main),
        Plot("Round time", round_time, "seconds", trends.points(name, "round_seconds")),
        Plot("Trainers", f"{len(run.trainers):,}", "count", trends.points(name, "trainers")),
    ]


def _curve_of(metric: str, run: RunReport) -> Plot:
    points: Points = list(zip(curve.steps, curve.means, strict=True)) if (curve := run.curves.get(metric)) else []
    return Plot(printable(metric), figure(run.metrics[metric]) if metric in run.metrics else "-", "metric", points)


def _pulse_of(report: StatusReport) -> str:
    """One word for the whole swarm."""
    trained = [run for run in report.runs.values() if run.trainers]
    if report.leader is None:
        return "No leader"
    if any(run.stalled for run in trained):
        return "Stalled"
    if not trained:
        return "No trainers"
    return "Live" if any(run.state == "running" for run in trained) else trained[0].state.capitalize()
