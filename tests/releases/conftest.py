import contextlib

import pytest

from benchmarks import releases
from tests.releases.forks import Forks
from tests.releases.processes import Code, Worker
from tests.releases.sides import Side
from tests.support import together


@pytest.fixture(scope="session")
def forks():
    with contextlib.closing(Forks()) as forks:
        yield forks


@pytest.fixture(scope="session")
def workers(forks, tmp_path_factory):
    """One long-lived worker for each release, started on first use."""
    started = {}

    def worker_for(code):
        if code not in started or started[code].exit_status is not None:
            started[code] = Worker(code, tmp_path_factory.mktemp("worker"), {})
        return started[code]

    yield worker_for
    for worker in started.values():
        worker.kill()


@pytest.fixture(scope="session", params=releases.RELEASES)
def release(request, forks, tmp_path_factory):
    return Code(request.param, forks, releases.install(request.param, tmp_path_factory.mktemp(request.param)))


@pytest.fixture
def sides(release, forks, workers, tmp_path):
    sides = [Side(code, workers(code), tmp_path) for code in (release, Code("today", forks))]
    yield sides
    try:
        together(*(side.close_trainers for side in sides))
    finally:
        for side in sides:
            side.kill_processes()


@pytest.fixture
def old(sides):
    return sides[0]


@pytest.fixture
def new(sides):
    return sides[1]


@pytest.fixture(params=["old-new", "new-old"])
def pair(request, old, new):
    """Runs a test twice, so that each side has each part."""
    return (old, new) if request.param == "old-new" else (new, old)
