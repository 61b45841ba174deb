"""The table's rows that have a rival, as bars."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.rounds.report import Results
from benchmarks.rounds.rows import ROWS
from benchmarks.rounds.systems import OURS, SYSTEMS

COLOURS = dict(zip(SYSTEMS, ["#1f6feb", "#8c959f", "#d29922"], strict=True))
BAR = 0.26


def plot(results: Results, path: Path) -> None:
    rows = {name: found for name, found in results.items() if OURS in found and len(found.keys() & SYSTEMS) > 1}
    figure = Figure(figsize=(9, 0.8 + 0.62 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, system in enumerate(SYSTEMS):
        times = {line: found[system].median_s for line, found in enumerate(rows.values()) if system in found}
        lines = [line + (place - 1) * BAR for line in times]
        bars = axes.barh(lines, list(times.values()), BAR, color=COLOURS[system], label=system)
        axes.bar_label(bars, fmt="%.3g", padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [ROWS[name].title for name in rows])
    axes.set_xlabel("seconds a round (less is better)")
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
