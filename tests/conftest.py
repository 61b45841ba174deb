import logging
import os
import socket
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import Swarm, background_tasks, wait_until_gone

pytest_plugins = ["tests.hardware.plugin"]
pytest.register_assert_rewrite("tests.client.optim.learners")

# Many trainers share this process, and their thread pools would fight over the cores.
torch.set_num_threads(1)

# The same examples on every run, however slow the machine.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")

# The developer's own secret and addresses must reach neither a test nor the processes that it starts.
for variable in [name for name in os.environ if name.startswith("AVERAGER_")]:
    del os.environ[variable]


@pytest.fixture
def swarm():
    """Makes trainers with embedded peers, and servers."""
    swarm = Swarm()
    yield swarm
    swarm.close()


@pytest.fixture(params=["embedded", "remote"])
def any_swarm(request):
    """Runs a test twice: with a peer in each trainer, and with all trainers attached to one server."""
    swarm = Swarm(remote=request.param == "remote")
    yield swarm
    swarm.close()


@pytest.fixture
def dead_address():
    """A loopback port that refuses connections. It stays bound, so that no other process can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture
def launch():
    """Starts the `averager` command, with keywords as its extra variables. Whatever still runs is killed at the end."""
    processes = []

    def launch(*arguments, **variables):
        command, environment = [sys.executable, "-m", "averager", *arguments], {**os.environ, **variables}
        pipe = subprocess.PIPE
        processes.append(subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, encoding="utf-8"))
        return processes[-1]

    yield launch
    for process in processes:
        with process:
            process.kill()


@pytest.fixture(scope="module", autouse=True)
def _nothing_is_left_running():
    """A forgotten trainer would keep dialling, and fail some later test that patches the network or the clock."""
    yield
    wait_until_gone(background_tasks)


@pytest.fixture(autouse=True)
def _no_error_is_logged(caplog):
    """An unexpected failure is logged as an error, even where the next attempt succeeds. Clear the log to allow one."""
    yield
    records = [*caplog.get_records("call"), *caplog.records]
    assert [caplog.handler.format(record) for record in records if record.levelno >= logging.ERROR] == []
