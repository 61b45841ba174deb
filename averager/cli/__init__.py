"""The `averager` command. Each subcommand imports what it needs, so that `--help` does not wait for torch."""

import secrets
from typing import Annotated

import typer

from averager import __version__
from averager.errors import AveragerError, ConfigError

# Typer's own tracebacks would print local variables, the secret among them.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def main() -> None:
    try:
        app(prog_name="averager")
    except AveragerError as error:
        typer.echo(f"Error: {error}", err=True)
        raise SystemExit(2 if isinstance(error, ConfigError) else 1) from None


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"averager {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train one PyTorch model together, on any machines, with no central server."""


@app.command()
def secret() -> None:
    """Print a new secret. Set AVERAGER_SECRET to it on every machine of a swarm."""
    typer.echo(secrets.token_hex(24))


@app.command()
def serve(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to serve.")] = "127.0.0.1:7700",
    join: Annotated[list[str] | None, typer.Option(metavar="ADDR", help="A peer of the swarm to join.")] = None,
    advertise: Annotated[str | None, typer.Option(metavar="ADDR", help="The address that others dial.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Go beyond loopback without a secret.")] = False,
) -> None:
    """Run a standalone peer until SIGTERM or Ctrl-C."""
    from averager.cli.serving import run_peer
    from averager.settings import peer_settings

    run_peer(peer_settings(listen=listen, join=join, advertise=advertise, insecure=insecure, standalone=True))
