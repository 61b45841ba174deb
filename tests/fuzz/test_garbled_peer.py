"""One simulated peer's control messages are damaged. No node may crash, and none may refuse a sound node."""

import os

import pytest

from tests.fuzz.mutations import damaged_message
from tests.simulation.trainer import Habits
from tests.simulation.world import World

SEEDS = int(os.environ.get("GARBLED_SEEDS", 40))


@pytest.mark.parametrize("role", ["follower", "leader"])
def test_the_others_go_on_once_a_garbled_peer_is_gone(role):
    transcripts = "".join(_play(seed, role) for seed in range(SEEDS))
    assert transcripts.count("IS HUNG UP ON") > SEEDS / 2


def _play(seed, role):
    world = World(seed)
    habits = Habits(compute_seconds=0.3, patience_seconds=1, rank=world.random.choice([0, 4]), timeout_seconds=8)
    machines = [world.add(name, join="abc", habits=[habits], transfer_seconds=0.05) for name in "abc"]
    for machine in machines:
        world.start(machine)
    world.expect("one swarm", world.is_one_swarm, within=5)
    world.guarantees.on_mean = world.guarantees.on_not_counted = lambda *_, **__: None  # it may be believed
    broken = next(machine for machine in machines if (machine in world.leaders()) == (role == "leader"))
    broken.garble = lambda message: damaged_message(world.random, message) if world.random.random() < 0.2 else message
    try:
        world.run(5)
        world.kill(broken)
        trainers, since = world.trainers_on(*machines), world.clock.now

        def have_results():
            return all(trainer.results and trainer.results[-1].started_at > since for trainer in trainers)

        world.expect("a result for every other trainer", have_results, within=60)
    except Exception:
        print(f"Seed {seed}:\n{world.transcript}")
        raise
    return world.transcript
