"""The `averager` command. Each subcommand imports what it needs, so that `--help` does not wait for torch."""

import io
import secrets
import sys
from typing import Annotated, Any

import typer

from averager import __version__
from averager.errors import AveragerError, ConfigError
from averager.monitor.text import printable

# Typer's own tracebacks would print local variables, the secret among them.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


AnyPeer = Annotated[str, typer.Argument(metavar="ADDR", help="Any peer of the swarm.", show_default=False)]
SecretFile = Annotated[str | None, _option("FILE", "Read the secret from here, in place of AVERAGER_SECRET.")]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may lie outside the terminal's encoding
    try:
        app(prog_name="averager")
    except AveragerError as error:
        typer.echo(f"Error: {printable(str(error))}", err=True)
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
def invite(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The volunteer's, for all to see.", show_default=False)],
    expires: Annotated[str | None, _option("TIME", "Such as 12h, 7d or 4w. By default never.")] = None,
    secret_file: SecretFile = None,
) -> None:
    """Print an invite, which a volunteer uses in place of the secret. Unlike the secret, it can be revoked."""
    from averager.cli.config import secret_from
    from averager.cli.inviting import print_invite

    print_invite(name, expires, secret_from(secret_file))


@app.command()
def revoke(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As given to `invite`.", show_default=False)],
    address: AnyPeer,
    secret_file: SecretFile = None,
) -> None:
    """Remove a volunteer from the whole swarm. Every invite with that name ends, for good."""
    from averager.address import parse_destination
    from averager.cli.config import secret_from
    from averager.cli.inviting import revoke_invite

    revoke_invite(name, parse_destination(address, "ADDR"), secret_from(secret_file))


@app.command()
def serve(
    listen: Annotated[str | None, _option("HOST:PORT", "Where to serve. By default 127.0.0.1:7700.")] = None,
    join: Annotated[list[str] | None, _option("ADDR", "A peer of the swarm to join. May be repeated.")] = None,
    advertise: Annotated[str | None, _option("ADDR", "The address that others dial, if not --listen.")] = None,
    http: Annotated[str | None, _option("HOST:PORT", "Serve the dashboard, /metrics and /healthz here.")] = None,
    name: Annotated[str | None, _option("TEXT", "Shown to others. By default the host's name.")] = None,
    bandwidth: Annotated[str | None, _option("MBIT/S", "A hint of this machine's link speed.")] = None,
    silence: Annotated[str | None, _option("SECONDS", "A peer this long silent is dead. By default 5.")] = None,
    memory: Annotated[str | None, _option("SIZE", "For tensors, such as 8GB. By default half the machine's.")] = None,
    state_dir: Annotated[str | None, _option("DIR", "Where revocations are kept across restarts.")] = None,
    secret_file: SecretFile = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Go beyond loopback without a secret.")] = False,
    log_format: Annotated[str | None, _option("text|json", "The format of the log. By default text.")] = None,
    config: Annotated[str | None, _option("FILE", "A TOML file of settings.")] = None,
) -> None:
    """Run a standalone peer until SIGTERM or Ctrl-C.

    Each option is also a variable (AVERAGER_NAME) and a config key (name).
    Flags win over variables, and variables over the config file.
    """
    from averager.cli.config import serve_settings

    settings = serve_settings(
        config,
        listen=listen,
        join=join or None,
        advertise=advertise,
        http=http,
        name=name,
        bandwidth=bandwidth,
        silence=silence,
        memory=memory,
        state_dir=state_dir,
        secret_file=secret_file,
        insecure=insecure or None,
        log_format=log_format,
    )

    from averager.cli.serving import run_peer

    run_peer(settings)


@app.command()
def status(
    address: AnyPeer,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON. With --watch, one line a refresh.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second until Ctrl-C.")] = False,
    secret_file: SecretFile = None,
) -> None:
    """Show who is in a swarm, who is slow, and what its rounds wait for."""
    from averager.address import parse_destination
    from averager.cli.asking import show_status
    from averager.cli.config import secret_from, variable_warnings

    for warning in variable_warnings():
        typer.echo(printable(warning), err=True)
    show_status(parse_destination(address, "ADDR"), secret_from(secret_file), as_json=as_json, watch=watch)
