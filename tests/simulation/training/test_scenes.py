"""What seeds have found, each told as one short scene."""

import pytest

from tests.simulation.training.programs import Recipe
from tests.simulation.training.world import TrainingWorld


@pytest.fixture
def world():
    """Its transcript is shown when a test fails."""
    with TrainingWorld() as world:
        yield world
        print(world.transcript)
        world.invariants.conclude()


@pytest.mark.parametrize("compression", ["fp32", "powersgd:1"])
def test_trainers_that_change_different_tables_come_to_one_offer(world, compression):
    server, recipe = world.add_server("a"), Recipe(compression=compression, table_chance=0.3)
    trainers = [world.add_trainer(name, recipe, server=server) for name in "bc"]
    for program in server, *trainers:
        world.start(program)

    for _ in range(25):
        world.expect_step(trainers, within=3)


def test_an_evaluator_without_shapes_outlasts_the_death_of_its_only_donor(world):
    recipe = Recipe(min_trainers=1, has_late_shapes=True)
    server, donor = world.add_server("a"), world.add_trainer("b", recipe, join="a", saves_until_step=1)
    evaluator = world.add_trainer("c", recipe, join="a", is_evaluator=True)
    world.start(server)
    world.start(donor)
    world.expect_step([donor], within=3)

    world.start(evaluator)
    assert world.run_to(["Take"], within=3) is evaluator.machine
    world.kill(donor)
    world.run(2)
    assert evaluator.is_running
    world.start(donor)

    world.expect_step([donor, evaluator], within=5)
