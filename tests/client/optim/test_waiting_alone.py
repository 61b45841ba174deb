"""`when_alone`."""

import pytest

from averager_client import ConfigError, RunEnded
from tests.client.optim.learners import Learner, assert_identical, batch, mlp, train
from tests.keeper.scenes import KINDS, leave, sync
from tests.support import start


@pytest.mark.parametrize("kind", KINDS)
def test_one_waits_for_company_where_another_is_told_that_the_run_has_ended(any_swarm, kind):
    averagers = any_swarm.trainers(3, patience=0.1)
    choices = "wait", "raise", "raise"
    patient, hasty, leaver = learners = [
        Learner(averager, when_alone=choice, **KINDS[kind]) for averager, choice in zip(averagers, choices, strict=True)
    ]
    train(learners, 2)
    waiting = start(patient.step, batch(2))
    leave(leaver)
    with pytest.raises(RunEnded):
        hasty.step(batch(2))
    leave(hasty)

    assert not waiting.done()
    newcomers = [Learner(averager, mlp(7), **KINDS[kind]) for averager in any_swarm.trainers(2, min_trainers=3)]
    sync(*newcomers)
    train(newcomers, 1)
    waiting.result()
    assert patient.optimizer.swarm_step == 3
    assert_identical(patient, *newcomers)


def test_another_word_is_refused(swarm):
    with pytest.raises(ConfigError, match="when_alone"):
        Learner(swarm.trainer(), when_alone="sleep")
