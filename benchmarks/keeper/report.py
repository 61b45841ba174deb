"""The tables that the benchmark prints."""

from collections.abc import Iterable, Iterator
from statistics import fmean

from rich import box
from rich.table import Column, Table

from benchmarks.keeper.disk import STEPS, DiskUse
from benchmarks.keeper.memory import VISITORS_MBIT, Footprint
from benchmarks.keeper.rows import Row
from benchmarks.keeper.steps import StepTimes

Cells = dict[str, str]  # by heading


def of_steps(results: dict[Row, StepTimes]) -> Iterator[Table]:
    legend = "Mean seconds a step in each turn. The ratio should be at most 1.05. Sent: by a trainer in a step."
    yield _table(legend, (_step_cells(row, times) for row, times in results.items()))


def of_memory(results: dict[Row, Footprint]) -> Iterator[Table]:
    legend = "The server's peak resident MB. The multiples are of the replica, and should be at most 1.5."
    yield _table(legend, (_memory_cells(row, footprint) for row, footprint in results.items()))
    legend = f"A newcomer's sync(). The replica's bytes alone should fill at least 80% of its {VISITORS_MBIT} Mbit/s."
    yield _table(legend, (_download_cells(row, footprint) for row, footprint in results.items()))


def of_disk(results: dict[Row, DiskUse]) -> Iterator[Table]:
    yield _table("The folder's peak MB.", (_disk_cells(row, use) for row, use in results.items()))


def _step_cells(row: Row, times: StepTimes) -> Cells:
    return {
        "run": row.title,
        "links, Mbit/s": f"{row.trainers_mbit:g}{' behind NAT' * row.is_behind_nat}, server {row.server_mbit:g}",
        "compute": f"{row.compute_s:g}",
        "without": ", ".join(f"{turn.step_s:.3f}" for turn in times.plain),
        "with": ", ".join(f"{turn.step_s:.3f}" for turn in times.kept),
        "ratio": f"{times.ratio:.3f}",
        "folds": str(sum(turn.folds for turn in times.kept)),
        "sent MB without": f"{fmean(turn.sent_bytes for turn in times.plain) / 1e6:.1f}",
        "sent MB with": f"{fmean(turn.sent_bytes for turn in times.kept) / 1e6:.1f}",
    }


def _memory_cells(row: Row, footprint: Footprint) -> Cells:
    peak_bytes = max(footprint.peak_bytes.values())
    return {
        "run": row.title,
        "replica": _megabytes(row.replica_bytes),
        "without --keep": _megabytes(footprint.plain_bytes),
        **{task: _megabytes(size) for task, size in footprint.peak_bytes.items()},
        "peak, multiple": f"{peak_bytes / row.replica_bytes:.2f}",
        "excess, multiple": f"{(peak_bytes - footprint.plain_bytes) / row.replica_bytes:.2f}",
    }


def _download_cells(row: Row, footprint: Footprint) -> Cells:
    download = footprint.download
    return {
        "run": row.title,
        "steps to fold": str(download.unfolded_steps),
        "received MB": _megabytes(download.received_bytes),
        "seconds": f"{download.seconds:.1f}",
        "of the link": f"{8 * row.replica_bytes / download.seconds / (VISITORS_MBIT * 1e6):.0%}",
    }


def _disk_cells(row: Row, use: DiskUse) -> Cells:
    peaks = {f"{steps} steps": _megabytes(size) for steps, size in zip(STEPS, use.peak_bytes, strict=True)}
    return {"run": row.title, **peaks, "budget": _megabytes(use.budget_bytes)}


def _table(legend: str, lines: Iterable[Cells]) -> Table:
    subject, *headings = (lines := list(lines))[0]
    figures = [Column(heading, justify="right") for heading in headings]
    table = Table(subject, *figures, box=box.SIMPLE_HEAD, caption=legend, caption_justify="left")
    for cells in lines:
        table.add_row(*cells.values())
    return table


def _megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.0f}"
