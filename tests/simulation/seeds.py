"""One seed's outcome, in words."""

from tests.simulation.chaos import play
from tests.simulation.world import World


def failure_of(seed):
    """None if the seed passes."""
    try:
        play(World(seed), seed)
    except Exception as error:  # a node that raises has failed as much as one that breaks a guarantee
        return f"Seed {seed}: {type(error).__name__}: {error}\n  replay: python -m tests.simulation --replay {seed}"
    return None
