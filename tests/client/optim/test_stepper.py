from contextlib import ExitStack

import torch

from tests.client.optim.learners import BATCH, Dial, Learner, plain_sgd


def test_begin_waits_for_nobody_and_finish_applies_the_mean(any_swarm):
    """One thread takes two trainers through a step, which it could not if `begin` waited for the round."""
    learners = [Learner(averager, Dial(), plain_sgd) for averager in any_swarm.trainers(2)]
    steppers = []
    for learner, gradient in zip(learners, (1.0, 3.0), strict=True):
        work, stepper = learner.optimizer._start()
        work.add_batch({"value": torch.tensor([gradient])}, BATCH)
        steppers.append(stepper)

    in_flight = [stepper.begin(ExitStack()) for stepper in steppers]
    assert [learner.model.value.item() for learner in learners] == [0, 0]

    for stepper, step in zip(steppers, in_flight, strict=True):
        assert stepper.finish(*step)
    assert [(learner.model.value.item(), learner.optimizer.swarm_step) for learner in learners] == [(-2, 1)] * 2
