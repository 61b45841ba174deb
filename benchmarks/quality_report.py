"""The quality benchmark's figures, as a table and as a plot."""

from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from rich import box
from rich.table import Table

from benchmarks.quality_tasks import Task
from benchmarks.quality_training import Outcome

MARKERS = "osD^vP*hx+"


@dataclass(frozen=True)
class Row:
    """One way of sending gradients, with an outcome for each seed."""

    method: str
    outcomes: list[Outcome]

    @property
    def scores(self) -> list[float]:
        return [outcome.score for outcome in self.outcomes]

    @property
    def kilobytes(self) -> float:
        return mean(outcome.bytes_a_step for outcome in self.outcomes) / 1000


def tabulate(task: Task, rows: list[Row]) -> Table:
    """The first row is the exact one, which the others are compared with."""
    exact = rows[0]
    table = Table("method", "kB a step", "times fewer", "mean", "against exact", "each seed", box=box.MARKDOWN)
    table.title = f"{task.title}, {task.steps} steps: {task.metric}"
    for row in rows:
        table.add_row(
            row.method,
            f"{row.kilobytes:.1f}",
            f"{exact.kilobytes / row.kilobytes:.1f}",
            f"{mean(row.scores):.{task.decimals}f}",
            f"{mean(row.scores) - mean(exact.scores):+z.{task.decimals}f}",
            " ".join(f"{score:.{task.decimals}f}" for score in row.scores),
        )
    return table


def plot(results: dict[Task, list[Row]], path: Path) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for panel, (task, rows) in zip(panels, results.items(), strict=True):
        _draw(panel, task, rows)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def _draw(panel: Axes, task: Task, rows: list[Row]) -> None:
    panel.axhline(mean(rows[0].scores), color="grey", linestyle=":", label="exact")
    for row, marker in zip(rows, MARKERS, strict=True):
        score = mean(row.scores)
        spread = [[score - min(row.scores)], [max(row.scores) - score]]
        panel.errorbar(row.kilobytes, score, spread, fmt=marker, ms=9, mfc="none", mew=1.5, lw=0.8, label=row.method)
    panel.set(title=task.title, xscale="log", xlabel="kB that a trainer sends in a step", ylabel=task.metric)
    panel.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:,.0f}", minor_formatter="")
    panel.spines[["top", "right"]].set_visible(False)
