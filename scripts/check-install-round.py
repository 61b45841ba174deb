"""One real round on whatever is installed: a server, an attached trainer, and a spawned one with its own peer."""

import argparse
import http.client
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy
import torch

import averager_client
from averager.tasks import new_event_loop


def average(value: float, weight: float, **settings: str) -> None:
    torch.set_num_threads(1)
    tensors = [torch.full((500, 500), value, dtype=torch.bfloat16), numpy.full(3, value, dtype=numpy.float64)]
    with averager_client.Averager(timeout=300, **settings) as averager:
        averager.average(tensors, weight=weight)
    assert all((tensor == 4).all() for tensor in tensors), tensors  # (1·1 + 3·5) / 4


def output_of(*arguments: str) -> str:
    return subprocess.check_output(["averager", *arguments], text=True)


@contextmanager
def server() -> Iterator[tuple[str, str]]:
    """Yields the addresses of the peer and of its dashboard."""
    command = ["averager", "serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--name", "hub"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            banner = "".join(_until_dashboard(process.stdout))
            peer, *_, dashboard = re.findall(r"127\.0\.0\.1:[1-9]\d*", banner)
            yield peer, dashboard
        finally:
            process.terminate()
    assert process.returncode == 0, f"the server exited with {process.returncode}"


def _until_dashboard(lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        yield line
        if line.startswith("Dashboard"):
            return
    raise SystemExit("The server did not start.")


def fetch(address: str, path: str) -> str:
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def main(loop: str) -> None:
    assert averager_client.__file__.startswith(sys.prefix), f"{averager_client.__file__} is not the installed copy"
    with closing(new_event_loop()) as found:
        assert type(found).__module__.startswith(loop), f"expected a loop from {loop}, found {found}"
    assert "--listen" in output_of("serve", "--help")

    os.environ["AVERAGER_SECRET"] = output_of("secret")
    with server() as (peer, dashboard):
        settings = {"join": peer, "compression": "bf16"}
        other = multiprocessing.get_context("spawn").Process(target=average, args=(1, 1), kwargs=settings, daemon=True)
        other.start()
        average(5, 3, peer=peer, compression="fp16")
        other.join()
        assert other.exitcode == 0, f"the spawned trainer exited with {other.exitcode}"
        assert "hub" in output_of("status", peer)
        assert "averager_build_info" in fetch(dashboard, "/metrics")
        assert "<html" in fetch(dashboard, "/")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loop", choices=["uvloop", "asyncio"], required=True, help="the event loop to expect")
    main(parser.parse_args().loop)
