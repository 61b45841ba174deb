"""What a leader's status says of runs that stand still, slow down and lose trainers."""

import pytest
import torch

from averager.monitor.answers import most_awaited
from averager.monitor.report import read_status
from averager.swarm.status import status_of
from tests.simulation.world import World
from tests.support import average_together, wait_until
from tests.swarm.scenes import start_swarm


@pytest.fixture
def world():
    return World()


def start_busy(world, **habits):
    """Three trainers that state a rate of 25, as of their last round."""
    trainers = start_swarm(world, "abc", compute_seconds=1, **habits)
    for trainer in trainers:
        trainer.info.activity.samples_per_second = 25
    world.run(10)
    return trainers


def run_of(world):
    return read_status(status_of(world.node_on(world.machines[0]))).runs["default"]


def test_a_run_that_has_lost_too_many_is_stalled_and_has_no_rate(world):
    start_busy(world)
    assert (run_of(world).stalled, run_of(world).samples_per_second) == (False, 75)

    for machine in world.machines[1:]:
        world.kill(machine)
    world.run(40)

    run = run_of(world)
    assert (run.stalled, run.samples_per_second) == (True, 0)
    assert run.idle_seconds == pytest.approx(40, abs=2)
    assert {lost.name: lost.age_seconds for lost in run.lost} == pytest.approx({"b": 40, "c": 40}, abs=1)


def test_so_is_one_whose_trainers_are_all_there_but_stuck(world):
    for trainer in start_busy(world):
        trainer.habits.compute_seconds = 1000
    world.run(15)

    assert (run_of(world).stalled, run_of(world).samples_per_second) == (True, 0)


def test_a_run_whose_trainers_are_back_is_not_stalled_while_they_compute(world):
    first, second, _ = start_busy(world)
    first.habits.compute_seconds = 1000
    world.run(2)
    for machine in world.machines[1:]:
        world.kill(machine)
    world.run(40)
    world.start(second.machine)
    world.run(3)

    assert run_of(world).idle_seconds > 40
    assert not run_of(world).stalled


def test_a_trainer_that_rounds_go_without_has_no_rate(world):
    *_, stuck = start_busy(world, patience_seconds=1)
    stuck.habits.compute_seconds = 1000
    world.run(15)

    assert (run_of(world).stalled, [own.samples_per_second for own in run_of(world).trainers]) == (False, [25, 25, 0])


def test_the_mark_follows_recent_waiting(world):
    _, first, second = start_busy(world)
    for slow, seconds in (first, 45), (second, 20):
        slow.habits.compute_seconds = 3
        world.run(seconds)
        assert most_awaited(run_of(world)).name == slow.info.name
        slow.habits.compute_seconds = 1
    world.run(40)

    assert most_awaited(run_of(world)) is None


def test_a_killed_trainer_of_a_server_is_lost_until_it_is_back_and_one_that_left_is_not(swarm):
    server = swarm.server()
    watcher, killed, leaving = (swarm.trainer(name=name, peer=server.address) for name in ("w", "killed", "leaving"))

    def names(part):
        return [each["name"] for each in watcher.status()["runs"]["default"][part]]

    wait_until(lambda: len(names("trainers")) == 3)
    leaving.close()
    killed._leave(clean=False)
    wait_until(lambda: names("trainers") == ["w"])
    assert names("lost") == ["killed"]
    assert [each["reason"] for each in watcher.status()["failures"]] == [
        "Lost: trainer 'killed', which did not say that it was leaving"
    ]

    swarm.trainer(name="killed", peer=server.address)
    wait_until(lambda: names("lost") == [])


def test_a_tiny_model_in_fp32_is_all_of_fp32(swarm):
    average_together(trainers := swarm.trainers(2), [[torch.ones(3), torch.ones(5, 7)] for _ in trainers])
    activity = trainers[0]._trainer.activity

    assert activity.encoded_bytes == activity.fp32_bytes > 0
