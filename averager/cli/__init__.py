"""The `averager` command. Each subcommand imports what it needs, so that `--help` waits for no gRPC or torch."""

import inspect
import io
import secrets
import sys
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated

import typer

from averager import __version__, limits
from averager.config.address import Address, parse_destination, parse_join
from averager.config.secret import secret_from
from averager.config.settings import OPTIONS
from averager.config.sources import flag_of, serve_settings, variable_warnings
from averager.config.values import parse_count, parse_name, parse_number, parse_path
from averager.errors import AveragerError, ConfigError
from averager.text import printable

# Typer's own tracebacks would print local variables, the secret among them.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
run_app = typer.Typer(no_args_is_help=True, help="Steer a run. These need the swarm's secret.")
app.add_typer(run_app, name="run")


AnyPeer = Annotated[str, typer.Argument(metavar="ADDR", help="Any peer of the swarm.")]
InvitedPeer = Annotated[str | None, typer.Argument(metavar="ADDR", help="Any peer. By default the invite's.")]
SecretFile = Annotated[str | None, typer.Option(metavar="FILE", help=OPTIONS["secret_file"].description)]
Run = Annotated[str, typer.Option("--run", metavar="RUN", help="The run's name.")]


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
    name: Annotated[str, typer.Argument(metavar="NAME", help="The volunteer's, for all to see.")],
    expires: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 12h, 7d or 4w. By default never.")
    ] = None,
    join: Annotated[
        list[str] | None, typer.Option(metavar="ADDR", help="A peer that the volunteer can dial. May be repeated.")
    ] = None,
    run: Annotated[str | None, typer.Option("--run", metavar="RUN", help="The run that they are to join.")] = None,
    secret_file: SecretFile = None,
) -> None:
    """Print an invite, which a volunteer uses in place of the secret. Unlike the secret, it can be revoked."""
    from averager.cli.invite_commands import print_invite

    run = "" if run is None else parse_name(run, "--run")
    print_invite(name, expires, secret_from(secret_file), parse_join(join or ()), run)


@app.command()
def revoke(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As given to `invite`.")],
    address: AnyPeer,
    secret_file: SecretFile = None,
) -> None:
    """Remove a volunteer from the whole swarm. Every invite with that name ends, for good."""
    from averager.cli.invite_commands import revoke_invite

    revoke_invite(name, parse_destination(address, "ADDR"), secret_from(secret_file))


def _with_a_flag_for_each_option(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a command's flags from its signature, so this puts the settings' options in place of `**flags`."""
    flags = []
    for name, field in OPTIONS.items():
        is_switch, is_repeated = field.default is False, field.default == ()
        kind = bool if is_switch else list[str] if is_repeated else str
        flag = typer.Option(flag_of(name), metavar=field.title or None, help=field.description)
        flags.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag]))
    *own, _ = inspect.signature(command).parameters.values()
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    return command


@app.command()
@_with_a_flag_for_each_option
def serve(
    config: Annotated[str | None, typer.Option(metavar="FILE", help="A TOML file of settings.")] = None, **flags: object
) -> None:
    """Run a standalone peer until SIGTERM or Ctrl-C.

    Each option is also a variable (AVERAGER_NAME) and a config key (name).
    Flags win over variables, and variables over the config file.
    """
    from averager.cli.serve_command import run_peer

    run_peer(serve_settings(config, **flags))


@app.command()
def status(
    address: InvitedPeer = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON. With --watch, one line a refresh.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second until Ctrl-C.")] = False,
    secret_file: SecretFile = None,
) -> None:
    """Show whether each run learns, moves and is safe on disk, and who holds it up."""
    from averager.cli.status_command import show_status

    for warning in variable_warnings():
        typer.echo(printable(warning), err=True)
    secret = secret_from(secret_file)
    show_status(_given_or_invited(address, secret), secret, as_json=as_json, watch=watch)


@app.command()
def pull(
    address: InvitedPeer = None,
    run: Annotated[
        str | None, typer.Option("--run", metavar="RUN", help="The run's name. By default the invite's, or 'default'.")
    ] = None,
    output: Annotated[str, typer.Option(metavar="FILE", help="The file to write.")] = "model.safetensors",
    secret_file: SecretFile = None,
) -> None:
    """Download a run's weights and buffers, from a keeper or a trainer, ready for load_state_dict."""
    from averager.security.access import directions_in

    path, secret = parse_path(output, "--output"), secret_from(secret_file)
    where = _given_or_invited(address, secret)
    name = (directions_in(secret).run or "default") if run is None else parse_name(run, "--run")

    from averager.cli.pull_command import pull_model

    pull_model(where, name, path, secret)


def _given_or_invited(address: str | None, secret: str | None) -> Address:
    from averager.cli.status_command import first_to_answer
    from averager.security.access import directions_in

    if address is not None:
        return parse_destination(address, "ADDR")
    if not (addresses := parse_join(directions_in(secret).join)):
        raise ConfigError("Give ADDR, the address of any peer. Only an invite that was made with --join names one.")
    return first_to_answer(addresses, secret)


@run_app.command()
def pause(address: AnyPeer, run: Run, secret_file: SecretFile = None) -> None:
    """Have all trainers wait after the present step."""
    _steer(address, run, secret_file, state="paused")


@run_app.command()
def resume(address: AnyPeer, run: Run, secret_file: SecretFile = None) -> None:
    """Let a run go on that was paused or stopped."""
    _steer(address, run, secret_file, state="running")


@run_app.command()
def stop(address: AnyPeer, run: Run, secret_file: SecretFile = None) -> None:
    """End all trainers after the present step, with RunEnded. Keepers go on holding the model."""
    _steer(address, run, secret_file, state="stopped")


@run_app.command()
def lr_scale(
    address: AnyPeer,
    run: Run,
    factor: Annotated[str, typer.Option(metavar="NUMBER", help="It replaces any earlier factor, so 1 undoes it.")],
    secret_file: SecretFile = None,
) -> None:
    """Multiply the learning rate of every later step. Under DiLoCo that is the outer rate."""
    _steer(address, run, secret_file, factor=parse_number(factor, "--factor", *limits.LR_SCALE))


def _steer(address: str, run: str, secret_file: str | None, *, state: str = "", factor: float = 0) -> None:
    from averager.cli.steering_commands import steer

    steer(parse_destination(address, "ADDR"), parse_name(run, "--run"), secret_from(secret_file), state, factor)


@run_app.command()
def reset(address: AnyPeer, run: Run, secret_file: SecretFile = None) -> None:
    """End a run's history, so that it starts anew. Its keepers move what they hold aside."""
    from averager.cli.run_commands import go_back

    go_back(parse_destination(address, "ADDR"), parse_name(run, "--run"), None, secret_from(secret_file))


@run_app.command()
def rollback(
    address: AnyPeer,
    run: Run,
    step: Annotated[int, typer.Option(metavar="N", help="One that a keeper holds. `averager status` lists them.")],
    secret_file: SecretFile = None,
) -> None:
    """Take a kept run and all its trainers back to an earlier step."""
    from averager.cli.run_commands import go_back

    step = parse_count(step, "--step", limits.COUNT)
    go_back(parse_destination(address, "ADDR"), parse_name(run, "--run"), step, secret_from(secret_file))
