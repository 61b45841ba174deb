import pytest

from tests.simulation.world import World


@pytest.fixture
def world():
    """A simulated swarm. Its transcript is shown when a test fails."""
    world = World()
    yield world
    print(world.transcript)
