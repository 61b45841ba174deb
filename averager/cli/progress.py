"""A download's progress on standard error: a bar in a terminal, and elsewhere a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from averager.text import size

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def showing_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes the bytes so far, and their total or 0."""
    console, shown_at = Console(stderr=True), time.monotonic()
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(progress.TextColumn("{task.description}", markup=False), *columns, console=console) as bar:
        task = bar.add_task(title, total=None)

        def show(done_bytes: int, total_bytes: int) -> None:
            nonlocal shown_at
            bar.update(task, completed=min(done_bytes, total_bytes), total=total_bytes or None)
            if not console.is_terminal and time.monotonic() > shown_at + _SECONDS_BETWEEN_LINES:
                shown_at = time.monotonic()
                amount = f"{size(done_bytes)} of {size(total_bytes)}" if total_bytes else "waiting for it to begin"
                print(f"{title}: {amount}", file=sys.stderr)

        yield show
