"""What seeds have found, each told as one short scene."""

import pytest

from averager.wire import pb
from tests.simulation.training.programs import RUN, Recipe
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


def test_trainers_that_restart_at_once_wait_for_a_keeper_that_has_not_reported_its_last_step(world):
    server, keeper = world.add_server("a"), world.add_server("k", join="a", is_keeper=True)
    trainers = [world.add_trainer(name, Recipe(), server=server, saves_until_step=2) for name in "bc"]
    for program in world.programs.values():
        world.start(program)
        world.run(0.1)
    for _ in range(2):
        world.expect_step(trainers, within=3)
    world.run_to(["verdict"], within=3)
    world.cut([keeper.machine], [server.machine], one_way=True)
    for trainer in trainers:
        world.kill(trainer)
        world.start(trainer)
    world.run(3)
    saved = keeper.saved
    world.mend()

    world.expect_step(trainers, within=3)
    assert saved.step == 3
    assert [trainer.history for trainer in trainers] == [saved, saved]


def test_a_reset_sets_off_no_false_alarm(world):
    """The keeper hears of it before the leader, whose last status still names the history that has ended."""
    world.add_server("a")
    keeper = world.add_server("k", join="a", is_keeper=True)
    trainers = [world.add_trainer(name, Recipe(), join="a") for name in "bc"]
    for program in world.programs.values():
        world.start(program)
        world.run(0.1)
    for _ in range(2):
        world.expect_step(trainers, within=3)
    world.run(0.2)

    keeper.go_back()
    world.machines[0].latency_seconds = 0.3
    world.expect("the trainers to be told", lambda: all(trainer.error for trainer in trainers), within=10)

    assert "and stuck" not in world.transcript
    assert "has not said that it has saved" not in world.transcript


def test_a_keeper_goes_on_saying_that_it_lacks_the_step_of_a_rollback(world):
    keeper = world.add_server("a", is_keeper=True)
    trainers = [world.add_trainer(name, Recipe(), join="a") for name in "bc"]
    for program in world.programs.values():
        world.start(program)
    for _ in range(2):
        world.expect_step(trainers, within=3)
    world.run(0.2)
    keeper.disk.seconds_a_change = 0.5  # so that it writes a step after it has tried
    world.expect_step(trainers, within=3)

    directive = pb.Directive(run=RUN, era=1, rollback_step=99)
    keeper.node.directives.learn([pb.SignedDirective(directive=directive.SerializeToString())])
    world.run(20)

    assert "waits for its keeper; 'a': it does not hold step 99" in world.transcript
