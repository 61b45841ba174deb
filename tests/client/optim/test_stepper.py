from contextlib import ExitStack

import pytest
import torch

from averager.errors import Behind
from tests.client.optim.learners import BATCH, Dial, Learner, assert_identical, batch, plain_sgd
from tests.support import start, together, wait_until, wait_until_offered


def test_begin_waits_for_nobody_and_finish_applies_the_mean(any_swarm):
    """One thread takes two trainers through a step, which it could not if `begin` waited for the round."""
    learners = [Learner(averager, Dial(), plain_sgd) for averager in any_swarm.trainers(2)]
    steppers = []
    for learner, gradient in zip(learners, (1.0, 3.0), strict=True):
        work, stepper = learner.optimizer._life._start()
        work.add_batch({"value": torch.tensor([gradient])}, BATCH)
        steppers.append(stepper)

    in_flight = [stepper.begin(ExitStack()) for stepper in steppers]
    assert [learner.model.value.item() for learner in learners] == [0, 0]

    for stepper, step in zip(steppers, in_flight, strict=True):
        assert stepper.finish(*step)
    assert [(learner.model.value.item(), learner.optimizer.swarm_step) for learner in learners] == [(-2, 1)] * 2


def test_the_run_goes_on_without_a_trainer_that_stops_between_powersgds_phases(any_swarm):
    averagers = any_swarm.trainers(3, min_trainers=2, patience=0.5, compression="powersgd:1")
    stopped, *others = learners = [Learner(averager) for averager in averagers]
    work, stepper = stopped.optimizer._life._start()
    stopped.backward(batch(0))
    work.add_batch({name: p.grad for name, p in stopped.model.named_parameters()}, BATCH)
    with ExitStack() as in_flight:
        step = stepper.begin(in_flight)  # only `finish` would offer the second phase
        wait_until_offered(stopped.averager)
        with others[1].averager.paused():
            first = start(others[0].step, batch(1))
            wait_until(lambda: "being computed by" in str(stopped.averager.status()))
        together(first.result, lambda: others[1].step(batch(2)))
        assert stopped.name not in others[0].optimizer.last_result.trainers
        with pytest.raises(Behind):
            stepper.finish(*step)

    stopped.optimizer.sync()
    assert_identical(*learners)
