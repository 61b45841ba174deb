"""Several trainers in one process, over real gRPC: a new process would pay seconds to import torch."""

import asyncio
import concurrent.futures
import functools
import shutil
import socket
import tempfile
import threading
import time
from contextlib import AsyncExitStack

import pytest
import torch

from averager.config.settings import ServeSettings
from averager.keeper import serving
from averager_client import Averager, PeerError, RoundTimeout
from averager_client._link import background

# Only a test that is about to fail waits this long, so it can be generous to a busy machine.
DEADLINE_SECONDS = 60.0
SECRET = "a secret that only these tests know"


class Swarm:
    """Makes trainers and standalone peers, and closes them all in the end.

    Each trainer embeds a peer that joins those before it. With `remote`, they all attach to one server instead.
    """

    def __init__(self, *, remote=False):
        self.remote = remote
        self._trainers = []
        self._servers = []

    def trainer(self, run="default", **options):
        """Returns once the leader knows of it. Give `join` or `peer` to place it yourself, and not wait."""
        options = {"name": f"trainer{len(self._trainers)}", "timeout": DEADLINE_SECONDS, **options}
        is_placed = "join" in options or "peer" in options
        placement = {} if is_placed else self._placement(options.get("secret"))
        averager = Averager(run, **placement, **options)
        self._trainers.append(averager)
        if not is_placed:
            wait_until(functools.partial(self._has_settled, averager), f"{averager} has joined")
        return averager

    def trainers(self, count, run="default", **options):
        """By default a round needs all of them, so no test depends on who is quickest."""
        return [self.trainer(run, **{"min_trainers": count, **options}) for _ in range(count)]

    def server(self, **settings):
        """A standalone peer, as `averager serve` runs it."""
        self._servers.append(Server(**settings))
        return self._servers[-1]

    def close(self):
        together(*(averager.close for averager in self._trainers))
        together(*(server.close for server in self._servers))

    def _placement(self, secret):
        if self.remote:
            return {"peer": (self._servers[0] if self._servers else self.server(secret=secret)).address}
        return {"join": [member.address for member in (*self._servers, *self._trainers) if member.address]}

    def _has_settled(self, newcomer):
        present = sum(map(_is_open, self._trainers))
        status = newcomer.status()
        return status["leader"] and sum(len(run["trainers"]) for run in status["runs"].values()) >= present


class Server:
    def __init__(self, **settings):
        self._open = AsyncExitStack()
        own = {"name": "server", "listen": "127.0.0.1:0"}
        if "state_dir" not in settings:
            own["state_dir"] = folder = tempfile.mkdtemp()
            self._open.callback(shutil.rmtree, folder)
        settings = ServeSettings.of(**own | settings)
        self._peer, self.keepers = on_peer_loop(self._open.enter_async_context(serving(settings)))
        self.address = self._peer.address

    def close(self):
        on_peer_loop(self._open.aclose())


def _is_open(averager):
    try:
        averager.status()
    except PeerError:
        return False
    return True


def on_peer_loop(coroutine):
    """Runs a coroutine on the loop that all of this process's peers share."""
    return background.run(coroutine)


def background_tasks():
    """The names of Averager's own tasks on that loop."""

    async def names():
        codes = [task.get_coro().cr_code for task in asyncio.all_tasks() - {asyncio.current_task()}]
        return [code.co_qualname for code in codes if "grpc" not in code.co_filename]

    return on_peer_loop(names()) if background._started else []


def start(call, *args, **kwargs):
    """Runs a call on a thread of its own, and returns its future."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(call(*args, **kwargs))
        except BaseException as error:  # pytest's failures are not Exceptions, and belong to the test too
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(*calls):
    """Runs the calls at once, and returns their results in order. The first error is raised as soon as it occurs."""
    futures = [start(call) for call in calls]
    for future in concurrent.futures.as_completed(futures):
        future.result()
    return [future.result() for future in futures]


def average_together(trainers, tensors, weights=None, **options):
    """One round, in which each trainer brings its own entry of `tensors` and of `weights`."""
    entries = zip(trainers, tensors, weights or [1.0] * len(trainers), strict=True)
    return together(*(functools.partial(t.average, own, weight=weight, **options) for t, own, weight in entries))


def wait_until(condition, what="the condition holds"):
    """Polls, and returns the condition's first true value."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.005)
    return value


def wait_until_gone(leftovers):
    """One empty sample is enough: the next may catch a call that is only passing."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while left := leftovers():
        assert time.monotonic() < deadline, f"these are left: {left}"
        time.sleep(0.005)


def free_address():
    """A loopback address on which nothing listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def wait_until_offered(averager, count=1):
    """Waits until the leader holds a waiting call from that many trainers."""

    def waiting():
        return [t for run in averager.status()["runs"].values() for t in run["trainers"] if t["waiting"]]

    wait_until(lambda: len(waiting()) >= count, f"{count} trainer(s) wait for a round")


def wait_until_told(averager, *phrases):
    """Lets brief calls time out until the message holds the phrases: the reason may still be on its way."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while True:
        with pytest.raises(RoundTimeout) as caught:
            averager.average([torch.ones(1)], timeout=0.15)
        if all(phrase in str(caught.value) for phrase in phrases):
            return
        assert time.monotonic() < deadline, f"expected {phrases}, and was told: {caught.value}"


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def filled(*values, shape=(3,), dtype=torch.float32):
    """One tensor for each value."""
    return [torch.full(shape, value, dtype=dtype) for value in values]
