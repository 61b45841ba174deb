"""`averager serve`. Its flags are declared in `config/settings.py`."""

import asyncio
import logging
import signal
import socket
from contextlib import AsyncExitStack
from types import FrameType

from averager.cli.logs import start_logging
from averager.config.address import DEFAULT_PORT, Address, parse_address, parse_join
from averager.config.settings import ServeSettings
from averager.config.sources import variable_warnings
from averager.monitor.hosts import HostCheck
from averager.monitor.site import Site, monitoring
from averager.security.access import directions_in, invite_in
from averager.tasks import new_event_loop
from averager.text import printable, quoted
from averager.transport.interfaces import bind

logger = logging.getLogger("averager")


def run_peer(settings: ServeSettings) -> None:
    start_logging(settings.log_format)
    for warning in variable_warnings():
        logger.warning("%s", warning)
    settings = settings.model_copy(update={"join": settings.join or parse_join(directions_in(settings.secret).join)})
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve(settings))


async def _serve(settings: ServeSettings) -> None:
    stop = _stop_on_signals()  # before the slow imports, so that an early signal ends it cleanly too
    invite_in(settings.secret)  # the peer checks both too, but only after seconds of importing
    if settings.listen:
        bind(settings.listen).close()
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(bind_http(settings.http)) if settings.http else None

        import torch

        from averager.keeper import serving

        torch.set_num_threads(1)  # a chunk is too small for more threads, and trainers on this machine need the cores
        peer, keepers = await stack.enter_async_context(serving(settings))
        lines = banner(str(peer.listening), peer.address, secured=settings.secret is not None)
        for keeper in keepers:
            step, folder = keeper.store.contents.head.step, printable(str(keeper.store.folder))
            held = f"at step {step:,}" if step else "still empty"
            lines.append(f"Keeping run {quoted(keeper.run)}, {held}, in {folder}")
        if listener and settings.http:
            address = Address(*listener.getsockname()[:2])
            lines.append(f"Dashboard: {_url_of(address)}")
            hosts = HostCheck(address, settings.http.host, settings.http_allow_host)
            site = Site(is_insecure=settings.insecure and settings.secret is None)
            await stack.enter_async_context(monitoring(listener, hosts, site, peer.driver.status, peer.driver.halt))
        _announce(lines, settings.log_format)
        await peer.run_until(stop)


def _stop_on_signals() -> asyncio.Event:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def on_signal(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one does not wait
        if not loop.is_closed():
            loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)  # Windows has no `add_signal_handler`
    return stop


def bind_http(address: Address) -> socket.socket:
    listener = bind(address, "http")
    if not address.is_loopback:
        logger.warning("The dashboard needs no secret: anyone who reaches %s sees the swarm's status.", address)
    return listener


def _url_of(address: Address) -> str:
    return f"http://{address._replace(host='localhost') if address.is_wildcard else address}/"


def banner(listening: str, address: str, *, secured: bool) -> list[str]:
    same_secret = ", with the same AVERAGER_SECRET or an invite" if secured else ""
    if parse_address(address).is_loopback:
        heading, option, flags = "To join, from this machine only (see --listen)", "", "--listen 127.0.0.1:0"
    else:
        heading, option, flags = "To join from another machine", "", f"--listen 0.0.0.0:{DEFAULT_PORT}"
        if not secured:
            option, flags = ", insecure=True", f"{flags} --insecure"
    target = f'"{address}"' if "[" in address else address  # zsh would read the brackets as a pattern
    return [
        f"Listening on {listening}, {'with mutual TLS' if secured else 'without a secret'}.",
        f"{heading}{same_secret}:",
        f'    Averager(join="{address}"{option})',
        f"    averager serve --join {target} {flags}",
    ]


def _announce(lines: list[str], log_format: str) -> None:
    if log_format == "json":  # log collectors read both streams, and expect JSON on each
        logger.info("%s", "\n".join(lines))
    else:
        print("\n".join(lines), flush=True)
