import functools

import pytest
import torch
from torch.optim import lr_scheduler

from averager_client import DiLoCo
from tests.client.optim.learners import (
    BATCH,
    Dial,
    Learner,
    Loop,
    adamw,
    alone,
    assert_follows,
    assert_identical,
    assert_same,
    batch,
    loss_of,
    miss,
    mlp,
    plain_sgd,
    train,
)
from tests.support import start, together, wait_until_offered

LOCAL_STEPS = 3
diloco = functools.partial(DiLoCo, local_steps=LOCAL_STEPS)
halving = functools.partial(lr_scheduler.StepLR, step_size=2, gamma=0.5)


def as_in_the_paper(sizes, outer_steps):
    centre = Loop(inner=functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True))
    workers = [Loop(inner=adamw, schedule=halving) for _ in sizes]
    for outer in range(outer_steps):
        for index, (worker, size) in enumerate(zip(workers, sizes, strict=True)):
            worker.model.load_state_dict(centre.model.state_dict())
            for step in range(LOCAL_STEPS):
                worker.step(batch(outer * LOCAL_STEPS + step, index, size))
        for parameter, *ends in zip(*(loop.model.parameters() for loop in (centre, *workers)), strict=True):
            parameter.grad = sum((parameter - end).detach() * n for end, n in zip(ends, sizes, strict=True)) / sum(
                sizes
            )
        centre.optimizer.step()
    return centre


def step_until(learner, outer_step):
    """Returns the number of local steps that it took."""
    steps = 0
    while learner.optimizer.swarm_step < outer_step:
        learner.step(batch(steps))
        steps += 1
    return steps


def push_all(learner, *gradients):
    for gradient in gradients:
        learner.push(gradient)


def test_it_matches_the_paper(any_swarm, received):
    learners = [Learner(averager, inner=adamw, schedule=halving, kind=diloco) for averager in any_swarm.trainers(2)]
    train(learners, 3 * LOCAL_STEPS, sizes=[4, 12])

    assert_follows(as_in_the_paper([4, 12], outer_steps=3), *learners)
    assert_identical(*learners)
    assert (learners[0].optimizer.swarm_step, learners[0].optimizer.samples_seen) == (3, 3 * LOCAL_STEPS * 16)
    assert received == []


@pytest.mark.parametrize("compression", ["bf16", "int8", "powersgd:4"])
def test_replicas_part_between_outer_steps_and_are_equal_after_each(swarm, compression):
    learners = [Learner(a, inner=adamw, kind=diloco) for a in swarm.trainers(2, compression=compression)]
    for first in range(0, 3 * LOCAL_STEPS, LOCAL_STEPS):
        train(learners, LOCAL_STEPS - 1, first=first, sizes=[32, 32])
        assert not learners[0].model[0].weight.equal(learners[1].model[0].weight)
        train(learners, 1, first=first + LOCAL_STEPS - 1, sizes=[32, 32])
        assert_identical(*learners)
    held_out = batch(999, size=256)
    assert loss_of(learners[0].model, held_out) < 0.7 * loss_of(mlp(), held_out)


def test_a_bf16_trainer_shares_the_float32_anchor(swarm):
    models = mlp(), mlp().bfloat16()
    wide, narrow = (Learner(a, model, kind=diloco) for a, model in zip(swarm.trainers(2), models, strict=True))
    wide.optimizer.sync()
    train([wide, narrow], 2 * LOCAL_STEPS)

    assert_same(wide.shared, narrow.shared)
    assert_same(narrow.model[0].weight.data, wide.model[0].weight.data.bfloat16())
    assert wide.optimizer.samples_seen == 4 * LOCAL_STEPS * BATCH


def test_trainers_with_different_weights_finish_the_first_outer_step_in_the_same_call(swarm):
    learners = [Learner(averager, mlp(seed), kind=diloco) for seed, averager in enumerate(swarm.trainers(2))]
    learners[0].optimizer.sync()
    train(learners, LOCAL_STEPS)

    assert_identical(*learners)
    assert learners[0].optimizer.samples_seen == (2 * LOCAL_STEPS - 1) * BATCH


@pytest.mark.parametrize("joins_by", ["step", "sync"])
def test_a_late_joiner_cuts_its_first_period_short(swarm, joins_by):
    veteran = alone(swarm, inner=adamw, schedule=halving, kind=diloco)
    train([veteran], 2 * LOCAL_STEPS)
    late = alone(swarm, mlp(seed=1), adamw, schedule=halving, kind=diloco)
    late.step(batch(0)) if joins_by == "step" else late.optimizer.sync()
    assert_identical(veteran, late)

    waiting = start(train, [veteran], LOCAL_STEPS)
    wait_until_offered(late.averager)
    late.optimizer.sync()  # by its answer, word that the veteran waits has come
    assert step_until(late, 3) == 1
    waiting.result()
    assert late.optimizer.last_result.trainers == (veteran.name, late.name)
    assert_identical(veteran, late)


def test_a_slow_trainer_gives_what_it_has_before_the_others_patience_runs_out(swarm, monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr("averager_client._optim.pace.monotonic", lambda: clock[0])
    fast, slow = (alone(swarm, kind=DiLoCo, local_steps=5) for _ in range(2))
    slow.step(batch(0))
    waiting = start(train, [fast], 5)
    wait_until_offered(slow.averager)
    slow.optimizer.sync()  # by its answer, word that the other waits has come
    for seconds, outer_steps in ((0, 0), (29, 0), (2, 1)):  # half of the patience is 30 s
        clock[0] += seconds
        slow.step(batch(1))
        assert slow.optimizer.swarm_step == outer_steps

    waiting.result()
    assert slow.optimizer.samples_seen == (5 + 4) * BATCH
    assert_identical(fast, slow)


def test_a_trainer_that_missed_an_outer_step_replays_it_and_trains_on(swarm, received):
    steady, absent = (alone(swarm, schedule=halving, kind=diloco) for _ in range(2))
    train([steady, absent], 2 * LOCAL_STEPS - 1)
    miss(absent, [steady], 1)
    absent.step(batch(0))  # the last of its period: it must not idle until the next one ends
    assert received == ["step"]
    assert_identical(steady, absent)

    together(lambda: step_until(steady, 3), lambda: step_until(absent, 3))
    assert absent.optimizer.last_result.trainers == (steady.name, absent.name)
    assert_identical(steady, absent)


def test_a_batch_that_is_not_finite_is_dropped_and_keeps_the_time(swarm):
    learners = [Learner(a, Dial(), plain_sgd, kind=diloco, outer_lr=1.0, outer_momentum=0.0) for a in swarm.trainers(2)]
    together(lambda: push_all(learners[0], 1.0, float("nan"), 1.0), lambda: push_all(learners[1], 4.0, 4.0, 4.0))
    assert [own.model.value.item() for own in learners] == pytest.approx([-(2 * 2 + 3 * 12) / 5] * 2)


def test_a_trainer_whose_weights_blew_up_is_left_out_and_restored(swarm, caplog):
    learners = [Learner(a, Dial(), plain_sgd, kind=diloco, outer_lr=1.0, outer_momentum=0.0) for a in swarm.trainers(2)]
    together(lambda: push_all(learners[0], 3e38, 3e38, 3e38), lambda: push_all(learners[1], 1.0, 1.0, 1.0))

    assert [own.model.value.item() for own in learners] == [-3.0, -3.0]
    assert "work since the last step is dropped" in caplog.text
