"""Ctrl-C inside `Averager(...)` leaves nothing behind: no trainer in the run, no open port and no task."""

import asyncio
import itertools
import signal
import socket
import sys
import threading

import grpc
import pytest

from averager.config.address import parse_address
from averager.peer import peer
from averager.transport.dialer import Dialer
from averager_client import Averager
from averager_client._link import link
from averager_client._link.connection import ServerConnection
from tests.support import DEADLINE_SECONDS, SECRET, average_together, filled, free_address, on_peer_loop, wait_until


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    yield
    signal.signal(signal.SIGINT, before)


class Scene:
    """A trainer that waits for a second one, and the options with which that would start."""

    def __init__(self, swarm):
        self._swarm, self._first = swarm, swarm.trainer(secret=SECRET, name="first")
        self._listen = free_address()
        place = {"peer": self._first.address} if swarm.remote else {"join": self._first.address, "listen": self._listen}
        self.options = {"name": "second", "secret": SECRET, **place}
        self._tasks = own_tasks()

    def assert_nothing_stays(self):
        socket.create_server(parse_address(self._listen)).close()
        wait_until(lambda: own_tasks() <= self._tasks, "its tasks have ended")
        wait_until(lambda: len(self._first.status()["runs"]["default"]["trainers"]) == 1, "it has left the run")

    def assert_a_second_try_works(self):
        trainers = [self._first, self._swarm.trainer(**self.options)]
        assert average_together(trainers, filled(1, 3))[0].trainers == ("first", "second")


def own_tasks():
    """Those that start a trainer, or keep it attached."""

    async def collect():
        owners = "PeerLink.", "ServerConnection.", "Driver._follow"
        return {task for task in asyncio.all_tasks() if task.get_coro().__qualname__.startswith(owners)}

    return on_peer_loop(collect())


@pytest.fixture
def scene(any_swarm):
    return Scene(any_swarm)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def interrupt(monkeypatch):
    """Presses Ctrl-C once, when a function is called off the main thread, and lets that go on only afterwards."""

    def install(owner, name):
        original, is_raised = getattr(owner, name), threading.Event()

        def raise_and_tell(*_):
            is_raised.set()
            raise KeyboardInterrupt

        def interrupted(*arguments):
            monkeypatch.setattr(owner, name, original)
            press_ctrl_c()
            assert is_raised.wait(DEADLINE_SECONDS)
            return original(*arguments)

        signal.signal(signal.SIGINT, raise_and_tell)
        monkeypatch.setattr(owner, name, interrupted)

    return install


@pytest.mark.parametrize(
    ("any_swarm", "owner", "name"),
    [
        pytest.param("embedded", peer, "credentials_for", id="deriving the key"),
        pytest.param("embedded", peer, "choose_advertise", id="looking up names"),
        pytest.param("embedded", grpc.aio._server.Server, "start", id="starting to serve"),
        pytest.param("embedded", peer.Peer, "attach", id="joining"),
        pytest.param("remote", link, "credentials_for", id="deriving the key for a server"),
        pytest.param("remote", Dialer, "greet", id="greeting a server"),
        pytest.param("remote", ServerConnection, "_send_heartbeats", id="attaching"),
        pytest.param("remote", ServerConnection, "_on_attached", id="attached"),
    ],
    indirect=["any_swarm"],
)
def test_ctrl_c_while_the_constructor_waits_leaves_nothing(scene, interrupt, owner, name):
    interrupt(owner, name)
    with pytest.raises(KeyboardInterrupt):
        Averager(**scene.options)

    scene.assert_nothing_stays()
    scene.assert_a_second_try_works()


def test_ctrl_c_does_not_wait_for_a_server_that_does_not_answer(monkeypatch, dead_address):
    async def press_and_hang(*_):
        press_ctrl_c()
        await asyncio.Event().wait()

    before = own_tasks()
    monkeypatch.setattr(Dialer, "greet", press_and_hang)
    with pytest.raises(KeyboardInterrupt):
        Averager(peer=dead_address)
    assert own_tasks() <= before


def construct(options, *, interrupted_call):
    """Raises as the constructor enters its n-th function of the client, which is where Python runs signal handlers."""
    calls = itertools.count()

    def trace(frame, *_):
        if frame.f_globals.get("__name__", "").startswith("averager_client") and next(calls) == interrupted_call:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return Averager(**options)
    finally:
        sys.settrace(before)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_ctrl_c_between_the_constructors_own_steps_leaves_nothing(scene):
    for call in itertools.count():
        try:
            construct(scene.options, interrupted_call=call).close()
            break
        except KeyboardInterrupt:
            scene.assert_nothing_stays()
    assert call > 5
