"""What the user sees: progress while the trainers work, then how it went."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table

from averager_client.demo._text import Text
from averager_client.demo._trainer import CODECS, Finished, Stepped

LOG_LINES = 10


def show_plan(console: Console, text: Text, steps: int) -> None:
    size = decimal(len(text.training) + len(text.held_out))
    console.print(f"Training one transformer on {text.source} ({size}) for {steps} steps.")
    console.print(f"Each of {len(CODECS)} processes sends its gradients in its own codec.\n")


@contextmanager
def show_progress(console: Console, steps: int) -> Iterator[Callable[[Stepped], None]]:
    """Yield the function to call at each step: it moves bars on a terminal, and prints lines elsewhere."""
    if not console.is_interactive:
        yield lambda report: _log_step(console, report, steps)
        return
    columns = "{task.description}", BarColumn(24), MofNCompleteColumn(), "{task.fields[note]}"
    with Progress(*columns, TimeRemainingColumn(), console=console) as progress:
        bars = {codec: progress.add_task(codec, total=steps, note="starting") for codec in CODECS}
        yield lambda report: progress.update(bars[report.codec], completed=report.step, note=_note(report))


def show_outcome(console: Console, trainers: list[Finished]) -> None:
    table = Table("trainer", "held-out loss before", "after", "sent", "weights' SHA-256", box=None, pad_edge=False)
    for trainer in trainers:
        losses = f"{trainer.loss_before:.3f}", f"{trainer.loss_after:.3f}"
        table.add_row(trainer.codec, *losses, decimal(trainer.bytes_sent), trainer.weights_digest[:16])
    sent, as_fp32 = sum(trainer.bytes_sent for trainer in trainers), _fp32_bytes(trainers)
    console.print("", table, "")
    console.print(f"Sent {decimal(sent)} in all: {sent / as_fp32:.0%} of the {decimal(as_fp32)} that fp32 needs.")


def show_verdict(console: Console, replicas_match: bool) -> None:
    if replicas_match:
        console.print("The replicas match, bit for bit.", style="bold green")
    else:
        console.print("The replicas differ.", style="bold red")


def _fp32_bytes(trainers: list[Finished]) -> int:
    """However shares fall, a value reaches its reducer from n − 1 peers, and its mean goes back to them."""
    return 2 * (len(trainers) - 1) * 4 * trainers[0].values_averaged


def _log_step(console: Console, report: Stepped, steps: int) -> None:
    if report.step in (1, steps) or report.step % max(1, steps // LOG_LINES) == 0:
        console.print(f"{report.codec}  step {report.step}/{steps}  {_note(report)}")


def _note(report: Stepped) -> str:
    return f"loss {report.loss:.2f}  sent {decimal(report.bytes_sent)}"
