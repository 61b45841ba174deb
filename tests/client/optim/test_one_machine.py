"""A swarm trains as one machine would on the combined batch."""

import functools

import pytest
import torch
from torch.optim import lr_scheduler

from averager_client import RoundTimeout
from tests.client.optim.learners import (
    BATCH,
    Dial,
    Learner,
    Loop,
    adamw,
    alone,
    assert_follows,
    assert_identical,
    batch,
    loss_of,
    mlp,
    plain_sgd,
    sgd,
    step_together,
    train,
)
from tests.support import start, together, wait_until_offered


def two_groups(parameters):
    first, *rest = parameters
    return adamw([{"params": [first], "lr": 0.03, "weight_decay": 0.5}, {"params": rest}])


INNER = {
    "nesterov": functools.partial(sgd, nesterov=True, weight_decay=0.01),
    "adamw in two groups": two_groups,
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=0.003, eps=1e-3, momentum=0.5),
    "adagrad": functools.partial(torch.optim.Adagrad, lr=0.05, initial_accumulator_value=0.1),
}


def test_equal_batches_match_one_machine(any_swarm, received):
    learners, reference = [Learner(averager) for averager in any_swarm.trainers(3)], Loop()
    train(learners, 10, reference=reference)

    assert_follows(reference, *learners)
    assert_identical(*learners)
    assert [(own.optimizer.swarm_step, own.optimizer.samples_seen) for own in learners] == [(10, 30 * BATCH)] * 3
    assert learners[0].optimizer.last_result.trainers == ("trainer0", "trainer1", "trainer2")
    assert received == []  # equal starts have nothing to fetch


@pytest.mark.parametrize("inner", INNER.values(), ids=INNER)
def test_unequal_batches_match_one_machine(swarm, inner):
    learners, reference = [Learner(averager, inner=inner) for averager in swarm.trainers(3)], Loop(inner=inner)
    train(learners, 6, reference=reference, sizes=[1, 5, 16])

    assert_follows(reference, *learners)
    assert_identical(*learners)


@pytest.mark.parametrize("compression", ["fp16", "bf16", "int8", "powersgd:2", "powersgd:2+fp16", "powersgd:2+bf16"])
def test_replicas_learn_and_stay_bit_identical_under_every_codec(swarm, compression):
    learners = [Learner(averager, inner=adamw) for averager in swarm.trainers(3, compression=compression)]
    held_out = batch(999, size=256)
    train(learners, 12, sizes=[16, 32, 48])

    assert_identical(*learners)
    assert loss_of(learners[0].model, held_out) < 0.5 * loss_of(mlp(), held_out)


def test_a_lone_trainer_really_trains(swarm):
    learner, reference = alone(swarm), Loop()
    train([learner], 4, reference=reference)
    assert_follows(reference, learner)


def test_a_lone_trainer_that_needs_company_waits_and_keeps_its_batch(swarm):
    first = Learner(swarm.trainer(), Dial(), plain_sgd)
    first.optimizer.sync()
    first.averager._trainer.timeout_seconds = 0.1
    with pytest.raises(RoundTimeout):
        first.push(1.0)
    assert (first.optimizer.swarm_step, first.model.value.item()) == (0, 0.0)

    first.averager._trainer.timeout_seconds = 60
    second = Learner(swarm.trainer(), Dial(), plain_sgd)
    together(lambda: first.push(2.0), lambda: second.push(6.0))
    assert first.model.value.item() == pytest.approx(-3.0)


def test_fast_and_slow_trainers_fill_a_target_batch_together(any_swarm):
    fast, slow = (Learner(averager, target_batch_size=5 * BATCH) for averager in any_swarm.trainers(2))
    reference = Loop()
    for step in range(3):
        batches = [batch(10 * step + index) for index in range(6)]
        for inputs in batches[:4]:
            fast.step(inputs)
        assert fast.optimizer.swarm_step == step
        fifth = start(fast.step, batches[4])
        wait_until_offered(slow.averager)
        slow.step(batches[5][:3])
        fifth.result()
        reference.step(torch.cat([*batches[:5], batches[5][:3]]))

    assert_follows(reference, fast, slow)
    assert_identical(fast, slow)
    assert slow.optimizer.samples_seen == 3 * (5 * BATCH + 3)


def test_a_target_counts_the_samples_of_all_trainers(swarm):
    learners = [Learner(averager, Dial(), plain_sgd, target_batch_size=100) for averager in swarm.trainers(2)]
    first, second = learners
    first.push(1.0, samples=60)
    reaching = start(second.push, 4.0, samples=40)
    wait_until_offered(first.averager)
    first.push(1.0, samples=20)
    reaching.result()
    assert [own.model.value.item() for own in learners] == pytest.approx([-2.0, -2.0])


def test_clipping_applies_to_the_mean_gradient(swarm):
    learners = [Learner(averager, max_grad_norm=0.3) for averager in swarm.trainers(2)]
    reference = Loop(max_grad_norm=0.3)
    train(learners, 4, reference=reference)

    assert_follows(reference, *learners)
    clipped = torch.cat([parameter.grad.flatten() for parameter in reference.model.parameters()])
    assert clipped.norm().item() == pytest.approx(0.3, rel=1e-4)


def test_a_scheduler_moves_with_swarm_steps_and_not_with_batches(swarm):
    schedule = functools.partial(lr_scheduler.OneCycleLR, max_lr=0.2, total_steps=10)  # it drives momentum too
    learner, reference = alone(swarm, schedule=schedule, target_batch_size=2 * BATCH), Loop(schedule=schedule)
    for step in range(5):
        learner.step(batch(step, 0))
        learner.step(batch(step, 1))
        reference.step(torch.cat([batch(step, 0), batch(step, 1)]))

    assert_follows(reference, learner)
    assert learner.lr == reference.lr


def test_a_scheduler_can_be_built_on_the_wrapper_and_stepped_by_hand(swarm):
    schedule = functools.partial(lr_scheduler.ExponentialLR, gamma=0.5)
    learner, reference = alone(swarm), Loop(schedule=schedule)
    scheduler = schedule(learner.optimizer)
    for step in range(3):
        train([learner], 1, first=step, reference=reference)
        scheduler.step()
    assert_follows(reference, learner)


def test_the_longest_standing_trainer_sets_the_learning_rate_of_all(swarm):
    senior, junior = learners = [Learner(averager) for averager in swarm.trainers(2)]
    reference = Loop()
    train(learners, 1, reference=reference)
    for loop, lr in ((senior, 0.02), (reference, 0.02), (junior, 5.0)):
        loop.optimizer.param_groups[0]["lr"] = lr
    train(learners, 2, first=1, reference=reference)

    assert_follows(reference, *learners)
    assert junior.lr == 0.02


def test_a_learning_rate_that_is_a_tensor_stays_one(swarm):
    lr = torch.tensor(0.5)
    senior, junior = swarm.trainers(2)
    learners = [Learner(senior, inner=adamw), Learner(junior, inner=functools.partial(adamw, lr=lr))]
    train(learners, 2)
    assert learners[1].lr is lr
    assert lr.item() == pytest.approx(0.01)


def test_a_closure_runs_once_with_gradients_and_its_loss_is_returned(swarm):
    learner, reference, calls = alone(swarm), Loop(), []

    def closure():
        learner.backward(batch(0))
        calls.append("loss")
        return calls[-1]

    with torch.no_grad():
        assert learner.optimizer.step(closure) == "loss"
    reference.step(batch(0))
    assert calls == ["loss"]
    assert_follows(reference, learner)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_batch_that_is_not_finite_is_dropped_and_its_trainer_stays_in_step(swarm, caplog, poison):
    learners, reference = [Learner(averager) for averager in swarm.trainers(2)], Loop()
    train(learners, 1, reference=reference)
    step_together(learners, [batch(1) * poison, batch(2)])
    reference.step(batch(2))
    assert learners[0].optimizer.last_result.trainers == ("trainer1",)
    assert "A batch is dropped: the gradient of '0.bias' holds nan" in caplog.text

    train(learners, 1, first=3, reference=reference)
    assert_follows(reference, *learners)
    assert_identical(*learners)


def test_a_dropped_batch_spares_those_gathered_before_it(swarm):
    learner = alone(swarm, Dial(), plain_sgd, target_batch_size=2 * BATCH)
    for gradient in (1.0, float("nan"), 3.0):
        learner.push(gradient)
    assert (learner.optimizer.samples_seen, learner.model.value.item()) == (2 * BATCH, -2.0)


def test_no_step_takes_place_when_every_batch_is_dropped(swarm, caplog):
    learners = [Learner(averager, Dial(), plain_sgd) for averager in swarm.trainers(2)]
    for gradient in (float("nan"), 2.0):
        together(*(functools.partial(own.push, gradient) for own in learners))
    assert [(own.optimizer.swarm_step, own.model.value.item()) for own in learners] == [(1, -2.0)] * 2
    assert "this step did not take place" in caplog.text
