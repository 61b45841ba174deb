"""The table that the benchmark prints."""

from rich import box
from rich.table import Column, Table

from benchmarks.releases import RELEASES
from benchmarks.rounds.measure import Measurement
from benchmarks.rounds.rows import ROWS, Row
from benchmarks.rounds.systems import OURS

Results = dict[str, dict[str, Measurement]]  # By the row's name, then by system.

FIGURES = ["median s", "range s", "ours ÷ this", "error", "sent MB", "extra memory MB"]
LEGEND = (
    "A round lasts until the last peer holds the mean. Error: the worst, over the largest value. "
    "Sent: by one host in one round. Extra memory: one host's peak beyond the idle process and its "
    "tensors, and in brackets as a multiple of the tensors."
)


def table(results: Results) -> Table:
    figures = [Column(heading, justify="right") for heading in FIGURES]
    output = Table("row", "system", *figures, box=box.SIMPLE_HEAD, caption=LEGEND, caption_justify="left")
    for name in results:
        for number, cells in enumerate(_lines(ROWS[name], results)):
            output.add_row("" if number else ROWS[name].title, *cells)
        output.add_section()
    return output


def _lines(row: Row, results: Results) -> list[list[str]]:
    measurements = dict(results[row.name])
    ours = measurements.pop(OURS, None)
    if ours and row.baseline and (baseline := results.get(row.baseline, {}).get(OURS)):
        measurements[f"{OURS}, {ROWS[row.baseline].title}"] = baseline
    lines = [
        [*_cells(label, measurement, ours), _memory(measurement, row) if label in RELEASES else ""]
        for label, measurement in measurements.items()
    ]
    return [[*_cells(OURS, ours, None), _memory(ours, row)], *lines] if ours else lines


def _cells(label: str, this: Measurement, ours: Measurement | None) -> list[str]:
    return [
        label,
        f"{this.median_s:.3f}",
        f"{min(this.seconds):.3f}–{max(this.seconds):.3f}",
        f"{ours.median_s / this.median_s:.2f}" if ours else "",
        f"{this.error:.0e}",
        f"{this.bytes_sent / 1e6:.2f}",
    ]


def _memory(ours: Measurement, row: Row) -> str:
    multiple = ours.extra_memory_bytes / (4 * row.values)
    # Beside tiny tensors the fixed costs are everything, and a multiple says nothing.
    return f"{ours.extra_memory_bytes / 1e6:.0f}" + (f" ({multiple:.2f})" if multiple < 100 else "")
