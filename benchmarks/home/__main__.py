"""Training over home links. `busy` and `curves` need root."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from benchmarks.home import busy, curves, encoding, losses

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)
console = Console(emoji=False, width=120)

Names = Annotated[list[str] | None, typer.Argument(help="Default: all.")]
Seeds = Annotated[int, typer.Option(min=1)]


@app.command("busy")
def measure_busy(rows: Names = None) -> None:
    """How busy a GPU stays, and what it uploads."""
    results = {}
    for name in rows or busy.ROWS:
        results[name] = busy.measure(busy.ROWS[name])
        typer.echo(f"{name}: {results[name]}", err=True)
    console.print(busy.tabulate(results))


@app.command("losses")
def measure_losses(studies: Names = None, seeds: Seeds = 3) -> None:
    """The loss after a fixed number of batches."""
    results = {}
    for row, each in losses.measure([row for study in studies or losses.ROWS for row in losses.ROWS[study]], seeds):
        results[row] = each
        typer.echo(f"{row}: {each}", err=True)
    console.print(losses.tabulate(results))


@app.command("curves")
def measure_curves(methods: Names = None, seeds: Seeds = 3, image: Path = Path("docs/images/home.png")) -> None:
    """The loss against wall time."""
    results = {}
    for method in methods or curves.PLOTTED:
        results[method] = curves.measure(method, seeds)
        typer.echo(f"{method}: {results[method]}", err=True)
    console.print(curves.tabulate(results))
    curves.plot(results, image)


@app.command("encoding")
def measure_encoding() -> None:
    """The codecs' CPU time."""
    console.print(encoding.measure())


if __name__ == "__main__":
    torch.set_num_threads(1)
    app()
