"""Newcomers, stragglers, drift and rival histories."""

import functools

import pytest
import torch
from torch.optim import lr_scheduler

from averager.replica import journal
from tests.client.optim.learners import (
    BATCH,
    Learner,
    Loop,
    adamw,
    alone,
    assert_follows,
    assert_identical,
    assert_same,
    batch,
    miss,
    mlp,
    normed,
    train,
)
from tests.support import free_address, on_peer_loop, start, together, wait_until, wait_until_offered


def warm_up_then_drops(optimizer):
    stages = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.MultiStepLR(optimizer, [2, 4])]
    return lr_scheduler.SequentialLR(optimizer, stages, milestones=[2])


def decay(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def wait_until_it_sees(learner, trainers):
    wait_until(lambda: len(learner.averager.status()["runs"].get("default", {}).get("trainers", ())) == trainers)


def test_trainers_with_different_weights_agree_before_the_first_step(any_swarm):
    learners = [Learner(averager, mlp(seed)) for seed, averager in enumerate(any_swarm.trainers(3))]
    reference = Loop(mlp(0))
    learners[0].optimizer.sync()
    train(learners, 1)
    reference.step(batch(0))  # the others' gradients were taken at other weights
    train(learners, 2, first=1, reference=reference)

    assert_follows(reference, *learners)
    assert_identical(*learners)


def test_trainers_with_different_weights_agree_whoever_starts_first(swarm):
    senior, junior = (Learner(averager, mlp(seed)) for seed, averager in enumerate(swarm.trainers(2)))
    early = start(junior.step, batch(0))
    wait_until_offered(senior.averager)
    senior.step(batch(1))
    early.result()
    assert_identical(senior, junior)


@pytest.mark.parametrize("compression", ["fp32", "int8", "powersgd:2+bf16"])
def test_a_trainer_that_missed_steps_replays_them(swarm, received, compression):
    steady, absent = (alone(swarm, inner=adamw, schedule=decay, compression=compression) for _ in range(2))
    train([steady, absent], 2)
    miss(absent, [steady], 2, first=2)
    absent.optimizer.sync()

    assert received == ["step"] * 2
    assert_identical(steady, absent)
    train([steady, absent], 1, first=5)
    assert_identical(steady, absent)
    assert absent.optimizer.last_result.missed == 2


def test_a_stale_gradient_is_dropped_and_its_call_is_still_one_step(swarm, caplog):
    steady, absent, reference = alone(swarm), alone(swarm), Loop()
    train([steady, absent], 1, reference=reference)
    miss(absent, [steady], 1, first=1)
    returning = start(absent.step, batch(7))
    wait_until(lambda: absent.optimizer.swarm_step == 2)
    wait_until_offered(steady.averager)
    steady.step(batch(2))
    returning.result()

    train([reference], 2, first=1)
    assert_follows(reference, steady, absent)
    assert absent.optimizer.last_result.trainers == (steady.name,)
    assert "its gradients were stale and are dropped" in caplog.text


def test_with_a_target_a_stale_trainer_catches_up_and_goes_on_gathering(swarm):
    steady, absent = (alone(swarm, target_batch_size=2 * BATCH) for _ in range(2))
    miss(absent, [steady], 4)
    absent.step(batch(7))

    assert_identical(steady, absent)
    assert (absent.optimizer.swarm_step, absent.optimizer.state_dict()["own"]["samples"]) == (2, 0)


@pytest.mark.parametrize(("capacity", "steps"), [(0, 2), (2**20, 5)], ids=["forgotten", "larger than a snapshot"])
def test_a_snapshot_stands_in_for_too_long_a_replay(swarm, received, monkeypatch, capacity, steps):
    monkeypatch.setattr(journal, "CAPACITY_BYTES", capacity)
    steady, absent = alone(swarm), alone(swarm)
    train([steady, absent], 1)
    miss(absent, [steady], steps)
    absent.optimizer.sync()

    assert received == ["snapshot"]
    assert_identical(steady, absent)


@pytest.mark.parametrize("schedule", [decay, warm_up_then_drops])
def test_a_snapshot_brings_buffers_optimizer_state_and_the_schedule(swarm, received, schedule):
    veteran = alone(swarm, normed(), adamw, schedule=schedule)
    train([veteran], 3)
    newcomer = alone(swarm, normed(seed=1), adamw, schedule=schedule)
    group = newcomer.optimizer.param_groups[0]
    newcomer.optimizer.sync()
    assert received == ["snapshot"]
    assert_identical(veteran, newcomer)
    assert newcomer.optimizer.param_groups[0] is group

    for step in range(4):
        train([veteran, newcomer], 1, first=step)
        assert newcomer.lr == veteran.lr
    assert_identical(veteran, newcomer)


def test_an_evaluator_follows_the_run_without_contributing_and_can_train_later(swarm):
    veteran = alone(swarm, inner=adamw)
    evaluator = alone(swarm, mlp(seed=1), adamw)
    with evaluator.averager.paused():
        for step in range(2):
            train([veteran], 1, first=step)
            with torch.inference_mode():
                evaluator.optimizer.sync()
            assert_identical(veteran, evaluator)
    assert (evaluator.optimizer.samples_seen, evaluator.optimizer.last_result) == (2 * BATCH, None)

    evaluator.optimizer.sync()  # by its answer, the leader knows that the pause is over
    train([veteran, evaluator], 1)
    assert_identical(veteran, evaluator)


PLACES = {
    "outbound-only": lambda leader: {"join": leader.address, "outbound_only": True},
    "embedded": lambda leader: {"join": leader.address},
    "attached": lambda leader: {"peer": leader.address},
}


@pytest.mark.parametrize(
    "places",
    [("outbound-only", "outbound-only"), ("attached", "outbound-only"), ("embedded", "attached"), ("attached",) * 2],
    ids=" to ".join,
)
def test_snapshots_and_replays_reach_a_trainer_wherever_it_is(swarm, received, places):
    leader = swarm.server()

    def placed(place, seed):
        averager = swarm.trainer(min_trainers=1, patience=60, **PLACES[place](leader))
        return Learner(averager, mlp(seed, hidden=1024), adamw)  # a snapshot of several parcels

    donor = placed(places[0], seed=0)
    train([donor], 1)
    asker = placed(places[1], seed=1)
    asker.optimizer.sync()
    train([donor, asker], 1)
    miss(asker, [donor], 1)
    asker.optimizer.sync()

    assert received == ["snapshot", "step"]
    assert_identical(donor, asker)


@pytest.mark.parametrize("damage", [1e-3, float("nan")])
def test_drift_is_noticed_and_repaired(swarm, received, caplog, monkeypatch, damage):
    monkeypatch.setattr("averager.replica.updates.GradientReplica.steps_between_sketches", 3)
    senior, junior = learners = [Learner(averager) for averager in swarm.trainers(2)]
    train(learners, 1)
    junior.model[0].weight.data[0] += damage
    train(learners, 3, first=1)

    assert "drifted from the run's" in caplog.text
    assert received == ["snapshot"]
    assert_identical(senior, junior)


def test_a_senior_trainer_that_has_drifted_from_the_majority_is_the_one_to_reload(swarm, received, monkeypatch):
    monkeypatch.setattr("averager.replica.updates.GradientReplica.steps_between_sketches", 1)
    learners = [Learner(averager) for averager in swarm.trainers(3, reduction="median")]
    train(learners, 1)
    learners[0].model[0].weight.data[0] += 100
    train(learners, 2, first=1)

    assert received == ["snapshot"]
    assert learners[0].model[0].weight.abs().max() < 10


def test_a_difference_in_the_last_bit_is_not_drift(swarm, received, monkeypatch):
    monkeypatch.setattr("averager.replica.updates.GradientReplica.steps_between_sketches", 1)
    learners = [Learner(averager) for averager in swarm.trainers(2)]
    train(learners, 1)
    learners[1].model[0].weight.data *= 1 + 2**-23
    train(learners, 2, first=1)
    assert received == []


def test_a_trainer_whose_inner_optimizer_failed_raises_once_and_then_reloads(swarm):
    steady, failing = learners = [Learner(averager) for averager in swarm.trainers(2)]
    train(learners, 1)
    hook = failing.inner.register_step_post_hook(lambda *_: 1 / 0)
    other = start(steady.step, batch(1))
    with pytest.raises(ZeroDivisionError):
        failing.step(batch(2))
    other.result()
    hook.remove()

    train(learners, 1, first=2)
    assert_identical(steady, failing)


@pytest.mark.parametrize("steps", [(2, 4), (3, 3)], ids=["unequal", "tied"])
def test_two_histories_that_meet_go_on_from_one_with_the_most_samples(swarm, steps):
    bridge = free_address()
    sides = [Learner(swarm.trainer(join=bridge, min_trainers=1, patience=60)) for _ in steps]
    together(*(functools.partial(train, [sides[i]], steps[i], first=10 * i) for i in range(2)))
    longest = [side.shared for side in sides if side.optimizer.swarm_step == max(steps)]

    swarm.server(listen=bridge)
    for side in sides:
        wait_until_it_sees(side, trainers=2)
    together(*(side.optimizer.sync for side in sides))

    assert_identical(*sides)
    (winner,) = (shared for shared in longest if shared["history"] == sides[0].shared["history"])
    assert_same(sides[0].shared, winner)
    train(sides, 1)
    assert_identical(*sides)


def test_training_goes_on_when_the_leading_trainer_leaves(swarm):
    learners, reference = [Learner(a) for a in swarm.trainers(3, min_trainers=2, patience=60)], Loop()
    train(learners, 2, reference=reference)
    status = learners[0].averager.status()
    leader = next(peer["name"] for peer in status["peers"] if peer["id"] == status["leader"])
    next(own for own in learners if own.name == leader).averager.close()

    rest = [own for own in learners if own.name != leader]
    train(rest, 2, first=2, reference=reference)
    assert_follows(reference, *rest)
    assert_identical(*rest)


def test_each_gradient_counts_once_when_the_leader_dies_in_mid_step(swarm, received):
    leader = swarm.server()
    learners, reference = [Learner(averager) for averager in swarm.trainers(2)], Loop()
    train(learners, 1, reference=reference)
    waiting = start(learners[0].step, batch(1, 0))
    wait_until_offered(learners[0].averager)
    on_peer_loop(leader._peer._server.stop(0))
    together(leader.close, lambda: learners[1].step(batch(1, 1)), waiting.result)
    reference.step(torch.cat([batch(1, 0), batch(1, 1)]))

    train(learners, 1, first=2, reference=reference)
    assert_follows(reference, *learners)
    assert received == []
