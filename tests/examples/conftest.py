"""`make test-examples` runs this directory alone, in an environment that has the frameworks."""

import os

import pytest
import torch

from averager_client import Averager

torch.set_num_threads(1)

# The developer's own secret and addresses must reach neither a test nor the processes that it starts.
for variable in [name for name in os.environ if name.startswith("AVERAGER_")]:
    del os.environ[variable]


@pytest.fixture
def averager():
    """It trains alone, so a step takes a known number of batches."""
    with Averager(min_trainers=1) as averager:
        yield averager
