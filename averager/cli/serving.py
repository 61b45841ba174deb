"""`averager serve`."""

import asyncio
import logging
import signal
from types import FrameType

from averager.address import parse_address
from averager.loop import new_event_loop
from averager.settings import PeerSettings


def run_peer(settings: PeerSettings) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("averager").setLevel(logging.INFO)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve(settings))


async def _serve(settings: PeerSettings) -> None:
    stop = _stop_on_signals()  # before the slow imports, so that an early signal ends it cleanly too
    import torch

    from averager.peer.peer import Peer

    torch.set_num_threads(1)  # a chunk is too small to share out, and trainers on this machine need the cores
    peer = await Peer.start(settings)
    try:
        print(_banner(settings, str(peer.listening), peer.address), flush=True)
        await stop.wait()
    finally:
        await peer.close()


def _stop_on_signals() -> asyncio.Event:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def on_signal(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one does not wait
        loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)  # Windows has no `add_signal_handler`
    return stop


def _banner(settings: PeerSettings, listening: str, address: str) -> str:
    if parse_address(address).is_loopback:
        heading, flags = "To join, from this machine only (see --listen)", ""
    elif settings.secret:
        heading, flags = (
            "To join from another machine, with the same AVERAGER_SECRET",
            " --listen 0.0.0.0:7700",
        )
    else:
        heading, flags = "To join from another machine", " --listen 0.0.0.0:7700 --insecure"
    insecure = ", insecure=True" if "--insecure" in flags else ""
    return (
        f"Listening on {listening}, {'with mutual TLS' if settings.secret else 'without a secret'}.\n"
        f"{heading}:\n"
        f'    Averager(join="{address}"{insecure})\n'
        f"    averager serve --join {address}{flags or ' --listen 127.0.0.1:0'}"
    )
