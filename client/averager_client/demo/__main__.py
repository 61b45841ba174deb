"""The demo's command line."""

import signal
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from averager_client.demo._display import Display, show_outcomes, show_plan, show_verdict
from averager_client.demo._processes import ProcessDied
from averager_client.demo._story import MIN_STEPS, ROLES, StoryError, play
from averager_client.demo._text import MAX_BYTES, Text, TextError, python_reference, read_text

DATA_HELP = f"Your own text, in any encoding. The first {MAX_BYTES // 10**6} MB are used."

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def demo(
    data: Annotated[Path | None, typer.Option(metavar="FILE", help=DATA_HELP)] = None,
    steps: Annotated[int, typer.Option(min=MIN_STEPS, help="How many optimizer steps to take.")] = 400,
) -> None:
    """Train one small transformer in several processes. The leader is killed, then every trainer, and it goes on."""
    try:
        replicas_match = _run(read_text(data) if data else python_reference(), steps)
    except (TextError, ProcessDied, StoryError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from error
    raise typer.Exit(0 if replicas_match else 1)


def _run(text: Text, steps: int) -> bool:
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)  # file names print as they are
    show_plan(console, ROLES, text, steps)
    outcomes = play(text, steps, Display(console, ROLES, steps))
    replicas_match = len({outcome.finished.weights_digest for outcome in outcomes if outcome.survived}) == 1
    show_outcomes(console, outcomes)
    show_verdict(console, replicas_match)
    return replicas_match


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    app()
