"""When a round has a head start, and what that saves. `tests/simulation/sweeps.py` has the faults."""

import pytest

from averager.wire.features import HEAD_START, own_features
from tests.simulation.trainer import Habits
from tests.simulation.world import World
from tests.swarm.scenes import average, finish, start_swarm

NEW = {"features": own_features()}
OLD = {"features": [feature for feature in own_features() if feature != HEAD_START]}


def warmed_up(world, links, **habits):
    trainers = start_swarm(world, "abc", dict(zip("abc", links, strict=True)), min_trainers=3, **habits)
    first_calls = [average(world, *trainers, within=5)[0] for _ in range(2)]
    assert not any(call.plan.was_forecast for call in first_calls)
    return trainers


def round_trips(world, trainers, monkeypatch):
    """Of a round whose time is all in the links' delay."""
    monkeypatch.setattr(world.network, "delay", lambda source, target, *_: 0.5 * (source is not target))
    monkeypatch.setattr(world.random, "uniform", lambda least, _: least)
    return max(call.ended_at - call.started_at for call in average(world, *trainers, within=10))


@pytest.mark.parametrize(("link", "rank", "expected"), [(NEW, 0, 2), (OLD, 0, 3), (NEW, 4, 3), (OLD, 4, 6)])
def test_round_trips(world, monkeypatch, link, rank, expected):
    trainers = warmed_up(world, [link | {"transfer_seconds": 1e-4}] * 3, rank=rank)
    dials = 2 if rank else 1  # a simulated lane connects anew in each phase, and a real one does not
    assert round_trips(world, trainers, monkeypatch) - dials == pytest.approx(expected, abs=0.01)


def test_weights_may_change_from_round_to_round(world):
    trainers = warmed_up(world, [NEW] * 3)
    for weights in [3, 0, 5], [0, 2, 1]:
        for trainer, weight in zip(trainers, weights, strict=True):
            trainer.habits.weight = weight
        plan = average(world, *trainers)[0].plan
        assert plan.was_forecast
        assert [line.weight for line in plan.contributions] == weights


def test_one_older_peer_is_enough_to_stop_them(world):
    trainers = warmed_up(world, [NEW, NEW, OLD])
    assert not average(world, *trainers)[0].plan.was_forecast


def test_a_newcomer_costs_one_ordinary_round(world):
    trainers = warmed_up(world, [NEW] * 3)
    world.start(machine := world.add("d", join="a", habits=[Habits(compute_seconds=None)], **NEW))
    world.run(0.5)
    calls = [average(world, *trainers, *world.trainers_on(machine))[0] for _ in range(2)]
    assert [(call.names, call.plan.was_forecast) for call in calls] == [(list("abcd"), False), (list("abcd"), True)]


def test_so_do_tensors_of_another_size(world):
    trainers = warmed_up(world, [NEW] * 3)
    for trainer in trainers:
        trainer.habits.shape = (512, 512)
    calls = [average(world, *trainers)[0] for _ in range(2)]
    assert [(call.failures, call.plan.was_forecast) for call in calls] == [(0, False), (0, True)]


def test_a_trainer_may_take_longer_than_the_silence_limit_while_the_others_chunks_wait(world):
    *early, late = warmed_up(world, [NEW] * 3)
    calls = [trainer.average() for trainer in early]
    world.run(60)
    assert average(world, late)[0].plan.was_forecast
    world.expect("the others' results", lambda: all(call.plan for call in calls), within=1)


@pytest.mark.parametrize("seed", range(8))
def test_a_round_that_its_leader_has_delivered_stands_when_it_dies_together_with_a_contributor(seed):
    world = World(seed)
    leader, *survivors, other = trainers = start_swarm(world, "abcd", dict.fromkeys("abcd", NEW), shape=(16, 256))
    for _ in range(3):
        average(world, *trainers, within=2)
    world.run(0.1)
    world.at_next("verdict", lambda _: (world.kill(leader.machine), world.kill(other.machine)))

    first, *calls, _ = [trainer.average() for trainer in trainers]
    finish(world, *calls, within=10)

    assert first.plan.was_forecast
    assert [call.plan.attempt for call in calls] == [first.plan.attempt] * len(survivors)
