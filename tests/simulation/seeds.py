"""Which world a seed belongs to, and its outcome in words."""

from tests.simulation import chaos
from tests.simulation.training import stories
from tests.simulation.training.world import TrainingWorld
from tests.simulation.world import World


def prepare(seed, *, traces_messages=False):
    """A world, and the function that plays the seed in it. Even seeds run nodes, and odd ones whole trainers."""
    kind, play = (TrainingWorld, stories.play) if seed % 2 else (World, chaos.play)
    return kind(seed, traces_messages=traces_messages), play


def failure_of(seed):
    """None if the seed passes."""
    world, play = prepare(seed)
    try:
        play(world, seed)
    except Exception as error:  # code that raises has failed as much as code that breaks a guarantee
        return f"Seed {seed}: {type(error).__name__}: {error}\n  replay: python -m tests.simulation --replay {seed}"
    return None
