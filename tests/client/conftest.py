import threading
import time

import pytest

from tests.client.relay import Relay
from tests.support import Swarm, start


@pytest.fixture(scope="module", params=["embedded", "remote"])
def solo(request):
    """A trainer that needs nobody else, for the many tests that need no second one."""
    swarm = Swarm(remote=request.param == "remote")
    yield swarm.trainer(min_trainers=1)
    swarm.close()


@pytest.fixture
def relay_to():
    relays = []

    def make(target):
        relays.append(Relay(target))
        return relays[-1]

    yield make
    for relay in relays:
        relay.close()


@pytest.fixture
def time_out(monkeypatch):
    """Runs a call and makes its timeout pass once a condition holds, by moving the clock of that thread alone."""
    monotonic, own = time.monotonic, threading.local()
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 1e6 * getattr(own, "is_late", bool)())

    def run(call, *, once):
        def with_own_clock():
            own.is_late = once
            return call()

        return start(with_own_clock).result()

    return run
