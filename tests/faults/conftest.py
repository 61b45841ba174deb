import contextlib

import pytest

from benchmarks import hosts
from benchmarks.chaos.outcomes import violations
from tests.faults.fleet import Fleet


@pytest.fixture
def network():
    """Makes test hosts that last until the end of the test."""
    if not hosts.available():
        pytest.skip(hosts.available().reason)
    with contextlib.ExitStack() as stack:
        yield lambda size, **options: stack.enter_context(hosts.network(size, **options))


@pytest.fixture
def fleet(tmp_path):
    """Whatever a test is about, it fails if any call broke a guarantee or any process printed a traceback."""
    fleet = Fleet(tmp_path)
    yield fleet
    logs = [process.log for process in fleet.processes]
    for process in fleet.processes:
        process.kill()
    print(*logs, sep="\n")
    assert violations([outcome for trainer in fleet.trainers for outcome in trainer.outcomes]) == []
    assert not any("Traceback" in log for log in logs)
