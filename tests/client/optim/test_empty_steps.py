"""A step to which nobody has anything to give ends, also while an evaluator is in the run and never steps."""

import functools
import math

import pytest

from averager_client import DiLoCo
from tests.client.optim.learners import BATCH, Learner, Loop, assert_follows, assert_identical, mlp, train
from tests.support import together

MODES = {
    "plain": ("fp32", {}),
    "powersgd": ("powersgd:2", {}),
    "diloco": ("fp32", {"kind": DiLoCo, "local_steps": 1}),
}


def test_training_starts_when_a_paused_evaluator_came_first_with_other_weights(any_swarm):
    evaluator, reference = Learner(any_swarm.trainer(patience=60), mlp(seed=0)), Loop(mlp(seed=0))
    with evaluator.averager.paused():
        evaluator.optimizer.sync()
        learners = [Learner(any_swarm.trainer(), mlp(seed)) for seed in (1, 2)]
        train(learners, 1)  # these gradients were taken at other weights
        train(learners, 2, first=1, reference=reference)
        evaluator.optimizer.sync()

    assert_follows(reference, evaluator, *learners)


def test_training_goes_on_when_both_trainers_restart_and_only_an_evaluator_has_the_state(swarm):
    evaluator, reference = Learner(swarm.trainer(patience=60)), Loop()
    with evaluator.averager.paused():
        learners = [Learner(swarm.trainer()) for _ in range(2)]
        train(learners, 2, reference=reference)
        evaluator.optimizer.sync()
        for learner in learners:
            learner.averager._link.close(clean=False).result()

        restarted = [Learner(swarm.trainer()) for _ in range(2)]
        train(restarted, 1)
        train(restarted, 2, first=2, reference=reference)

    assert_follows(reference, *restarted)


@pytest.mark.parametrize(("compression", "options"), MODES.values(), ids=MODES)
def test_training_goes_on_when_both_trainers_drop_a_batch_in_one_step(swarm, compression, options):
    averagers = swarm.trainers(3, min_trainers=2, patience=60, compression=compression)
    evaluator, *learners = (Learner(averager, **options) for averager in averagers)
    with evaluator.averager.paused():
        train(learners, 1)
        evaluator.optimizer.sync()
        together(*(functools.partial(learner.push, math.nan) for learner in learners))
        assert [learner.optimizer.swarm_step for learner in learners] == [1, 1]
        train(learners, 1, first=1)

    assert_identical(*learners)
    assert learners[0].optimizer.samples_seen == 4 * BATCH


@pytest.mark.parametrize(
    "options", [{}, {"target_batch_size": 2 * BATCH}, MODES["diloco"][1]], ids=["plain", "target", "diloco"]
)
def test_training_goes_on_when_both_trainers_batches_are_wholly_masked(swarm, options):
    learners = [Learner(averager, **options) for averager in swarm.trainers(2, patience=60)]
    together(*(functools.partial(learner.push, math.nan, samples=0) for learner in learners))
    assert [learner.optimizer.swarm_step for learner in learners] == [0, 0]
    together(*(functools.partial(learner.push, 1.0, samples=2 * BATCH) for learner in learners))

    assert_identical(*learners)
    assert learners[0].optimizer.samples_seen == 4 * BATCH


def test_an_empty_step_waits_for_a_trainer_that_has_stalled_only_until_patience_ends(swarm):
    *learners, stalled = (Learner(averager) for averager in swarm.trainers(3, min_trainers=2, patience=0.1))
    stalled.optimizer.sync()
    together(*(functools.partial(learner.push, math.nan) for learner in learners))
    train(learners, 1)

    assert learners[0].optimizer.samples_seen == 2 * BATCH
