"""`averager status`. It never imports torch."""

import asyncio
import functools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from averager.config.address import Address
from averager.errors import AuthError, AveragerError, PeerError
from averager.identity import new_id
from averager.monitor.overview import overview_of
from averager.monitor.report import StatusReport, read_status
from averager.monitor.terminal import render
from averager.security.access import credentials_for
from averager.tasks import new_event_loop
from averager.text import printable
from averager.transport.dialer import Dialer
from averager.transport.streams import StreamClosed, ask_status
from averager.wire import pb
from averager.wire.greetings import Cause, DialFailure, GreetingResult

TIMEOUT_SECONDS = 10.0
_WATCH_SECONDS = 1.0
_UNLIMITED_COLUMNS = 10_000
_STEPS = {
    Cause.NAME: "name lookup",
    Cause.PORT: "port",
    Cause.SECRET: "secret",
    Cause.VERSION: "protocol version",
    Cause.INVITE: "invite",
}

Outcome = StatusReport | AveragerError
Show = Callable[[Outcome], None]


def show_status(address: Address, secret: str | None, *, as_json: bool, watch: bool) -> None:
    dialer = Dialer(credentials_for(secret, new_id()))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_COLUMNS)  # unwrapped lines suit grep
    picture = functools.partial(_picture, is_insecure=secret is None and not address.is_loopback)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        if watch:
            with suppress(KeyboardInterrupt), _display(console, None if as_json else picture) as show:
                runner.run(_watch(dialer, str(address), show))
        elif as_json:
            print(json.dumps(runner.run(fetch_report(dialer, str(address))).as_dict(), indent=2))
        else:
            console.print(picture(runner.run(fetch_report(dialer, str(address)))))


def first_to_answer(addresses: Sequence[Address], secret: str | None) -> Address:
    """Or else the last, which is not tried."""
    dialer = Dialer(credentials_for(secret, new_id()))
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        for address in addresses[:-1]:
            if not isinstance(runner.run(dialer.greet(str(address), None, TIMEOUT_SECONDS / 2)), DialFailure):
                return address
    return addresses[-1]


async def fetch_report(dialer: Dialer, address: str) -> StatusReport:
    return read_status(await fetch_status(dialer, address))


async def fetch_status(dialer: Dialer, address: str) -> pb.Status:
    answer = require_answer(await dialer.greet(address, None, TIMEOUT_SECONDS), address)
    try:
        async with dialer.channel(address, answer.peer.id) as channel:
            return await ask_status(channel, TIMEOUT_SECONDS)
    except StreamClosed as error:
        raise PeerError(f"The peer at {address} answered, but gave no status: {error}.") from None


def require_answer(answer: GreetingResult, address: str) -> pb.Greeting:
    if isinstance(answer, DialFailure):
        kind = AuthError if answer.cause in (Cause.SECRET, Cause.INVITE) else PeerError
        raise kind(f"Cannot reach {address} ({_STEPS[answer.cause]}): {answer.reason}.")
    return answer


async def _watch(dialer: Dialer, address: str, show: Show) -> None:
    while True:
        try:
            show(await fetch_report(dialer, address))
        except (AuthError, PeerError) as error:  # a restart is just what people want to watch
            show(error)
        await asyncio.sleep(_WATCH_SECONDS)


@contextmanager
def _display(console: Console, picture: Callable[[Outcome], RenderableType] | None) -> Iterator[Show]:
    """Without a picture it prints JSON."""
    if picture is None:
        yield _print_json_line
    elif console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda outcome: live.update(picture(outcome), refresh=True)
    else:
        yield lambda outcome: console.print(picture(outcome), "")


def _print_json_line(outcome: Outcome) -> None:
    if isinstance(outcome, StatusReport):
        print(json.dumps(outcome.as_dict()), flush=True)
    else:
        print(printable(str(outcome)), file=sys.stderr)


def _picture(outcome: Outcome, *, is_insecure: bool) -> RenderableType:
    if isinstance(outcome, StatusReport):
        return render(overview_of(outcome, is_insecure=is_insecure))
    return Text(printable(str(outcome)), "red")
