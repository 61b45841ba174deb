"""What the user sees: progress while the trainers work, then how it went."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Table

from averager_client.demo._messages import Outcome, Role, Stepped
from averager_client.demo._text import Text

LOG_LINES = 10
SMOOTHED_STEPS = 20  # one small batch's loss is mostly noise
DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16"}


class Display:
    """Live progress: bars on a terminal and a line now and then elsewhere, with events announced in between."""

    def __init__(self, console: Console, roles: Sequence[Role], steps: int) -> None:
        self._console, self._steps = console, steps
        columns = "{task.description}", BarColumn(24), MofNCompleteColumn(), "{task.fields[note]}"
        self.progress = Progress(*columns, console=console, refresh_per_second=4, disable=not console.is_interactive)
        names = [role.name for role in roles]
        self._bars = {name: self.progress.add_task(name, total=steps, note="not here yet") for name in names}
        self._losses = {name: deque[float](maxlen=SMOOTHED_STEPS) for name in names}

    def show_step(self, name: str, report: Stepped) -> None:
        self._losses[name].append(report.loss)
        note = f"loss {fmean(self._losses[name]):.2f}  sent {decimal(report.bytes_sent)}"
        if self._console.is_interactive:
            self.progress.update(self._bars[name], completed=report.step, note=note)
        elif report.step in (1, self._steps) or report.step % max(1, self._steps // LOG_LINES) == 0:
            self._console.print(f"{name:10} step {report.step}/{self._steps}  {note}")

    def show_death(self, name: str) -> None:
        self.progress.update(self._bars[name], note="killed")

    def announce(self, event: str) -> None:
        self._console.print(f"* {event}", style="bold yellow")


def show_plan(console: Console, roles: Sequence[Role], text: Text, steps: int) -> None:
    size = decimal(len(text.training) + len(text.held_out))
    console.print(f"Training one transformer on {text.source} ({size}) for {steps} steps.")
    table = _table("trainer", "model", "wire codec", "batch")
    for role in roles:
        table.add_row(role.name, DTYPE_NAMES[role.dtype], role.codec, str(role.batch_size))
    console.print("", table, "")


def show_outcomes(console: Console, outcomes: Sequence[Outcome]) -> None:
    table = _table("trainer", "held-out loss before", "after", "sent", "float32 weights' SHA-256")
    for outcome in outcomes:
        end, last = outcome.finished, outcome.stepped
        losses = f"{end.loss_before:.3f}", f"{end.loss_after:.3f}"
        weights = end.weights_digest[:16] if outcome.survived else f"(killed after step {last.step})"
        table.add_row(outcome.role.name, *losses, decimal(last.bytes_sent), weights)
    sent = sum(outcome.stepped.bytes_sent for outcome in outcomes)
    as_fp32 = sum(outcome.stepped.fp32_bytes for outcome in outcomes)
    console.print("", table, "")
    console.print(f"Sent {decimal(sent)} of gradients: {sent / as_fp32:.1%} of the {decimal(as_fp32)} that fp32 needs.")


def show_verdict(console: Console, replicas_match: bool) -> None:
    if replicas_match:
        console.print("The surviving replicas match, bit for bit.", style="bold green")
    else:
        console.print("The surviving replicas differ.", style="bold red")


def _table(*headers: str) -> Table:
    return Table(*headers, box=None, pad_edge=False)
