import pytest

from tests.ranks import machines
from tests.ranks.job import Job, results


@pytest.fixture(scope="package")
def job():
    """One `torchrun` serves all tests, since each of its processes pays seconds to import torch."""
    job = Job(3)
    yield job
    job.close()


@pytest.fixture
def machine(job):
    """Makes a trainer of some ranks: by default of two, whose first is not the job's."""
    yield lambda wrapping, ranks=(1, 2), **options: machines.Machine(job, list(ranks), wrapping, **options)
    results(job.begin(machines.close)())
