"""`optimizer.log` and `optimizer.metrics`."""

import functools
import math

import numpy as np
import pytest
import torch

from averager import limits
from averager_client import ConfigError, DiLoCo
from tests.client.optim.learners import BATCH, Learner, alone, batch, miss, mlp, through_a_file
from tests.keeper.scenes import KINDS, warnings_in
from tests.support import together, wait_until


def step(learner, samples=BATCH, gradient=1.0, **values):
    learner.optimizer.log(**values)
    learner.push(gradient, samples)


def run_of(learner):
    return learner.averager.status()["runs"]["default"]


@pytest.mark.parametrize("compression", ["fp16", "powersgd:2"])
@pytest.mark.parametrize("kind", KINDS)
def test_all_trainers_get_the_same_means_by_samples_without_another_round(any_swarm, kind, compression):
    one, other = (Learner(own, **KINDS[kind]) for own in any_swarm.trainers(2, compression=compression))
    assert one.optimizer.metrics == {}

    together(lambda: step(one, 10, loss=torch.tensor(1.0), only=7), lambda: step(other, 30, loss=np.float32(5)))

    assert one.optimizer.metrics == other.optimizer.metrics == {"loss": 4, "only": 7}
    run = run_of(one)
    assert (run["metrics"], run["credits"], run["rounds"]) == (
        {"loss": 4, "only": 7},
        {one.name: 10, other.name: 30},
        1,
    )
    assert run["curves"]["loss"] == {"steps": [1], "means": [4]}


@pytest.mark.parametrize("options", [{"target_batch_size": 40}, {"kind": DiLoCo, "local_steps": 2}])
def test_a_step_has_the_mean_of_its_own_batches_alone(swarm, options):
    learner = alone(swarm, **options)
    step(learner, 10, loss=1)
    assert learner.optimizer.metrics == {}
    step(learner, 30, loss=5)
    assert learner.optimizer.metrics == {"loss": 4}

    step(learner, 20, other=1)
    step(learner, 20)
    assert learner.optimizer.metrics == {"other": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_with_overlap_each_step_has_its_own_batch(swarm, kind):
    learner = alone(swarm, overlap=True, **KINDS[kind])
    for loss in 1, 2, 3:
        step(learner, loss=loss)
        assert learner.optimizer.metrics == ({"loss": loss - 1} if loss > 1 else {})
    learner.optimizer.sync()

    assert run_of(learner)["curves"]["loss"] == {"steps": [1, 2, 3], "means": [1, 2, 3]}


def test_several_values_for_one_batch_count_as_their_mean_as_they_were_when_logged(swarm):
    learner, value = alone(swarm), torch.ones(1, requires_grad=True)
    learner.optimizer.log(loss=value)
    value.data.fill_(100)
    step(learner, loss=3, self=2)

    assert learner.optimizer.metrics == {"loss": 2, "self": 2}


def test_a_closure_may_log(swarm):
    learner = alone(swarm)
    learner.optimizer.step(lambda: (learner.backward(batch(0)), learner.optimizer.log(loss=3)))

    assert learner.optimizer.metrics == {"loss": 3}


@pytest.mark.parametrize("bad", [math.nan, torch.tensor(math.inf), 1e300])
def test_a_value_that_is_not_finite_is_left_out(swarm, bad):
    one, other = map(Learner, swarm.trainers(2))

    together(lambda: step(one, loss=bad, lone=bad), lambda: step(other, loss=2))

    assert one.optimizer.metrics == other.optimizer.metrics == {"loss": 2}


def test_a_dropped_batch_takes_its_values_along(swarm):
    learner = alone(swarm, target_batch_size=BATCH)
    step(learner, gradient=math.nan, loss=100)
    step(learner, loss=1)

    assert learner.optimizer.metrics == {"loss": 1}


def test_names_past_the_limits_are_left_out_with_one_warning(swarm, caplog):
    learners = list(map(Learner, swarm.trainers(2)))
    odd = {"x" * 65: 1, "": 1, "\ud800": 1, "\x1b[2J": 1}
    names = [odd | {f"{own.name} {number}": 1 for number in range(40)} for own in learners]

    together(*(functools.partial(step, own, **values) for own, values in zip(learners, names, strict=True)))

    assert learners[0].optimizer.metrics == learners[1].optimizer.metrics
    assert len(learners[0].optimizer.metrics) == limits.METRICS
    assert not odd.keys() & learners[0].optimizer.metrics.keys()
    assert sum("is not logged" in text for text in warnings_in(caplog)) == 2


@pytest.mark.parametrize("value", ["0.5", None, torch.ones(2), np.ones(2), [1.0], torch.tensor(1j)])
def test_anything_but_one_number_is_refused(swarm, value):
    learner = alone(swarm)
    with pytest.raises(ConfigError, match="a number or a tensor of one value for 'loss'"):
        learner.optimizer.log(fine=1, loss=value)
    step(learner)

    assert learner.optimizer.metrics == {}


def test_a_trainer_that_catches_up_has_them_too(swarm):
    first, replaying = alone(swarm), alone(swarm)
    together(first.optimizer.sync, replaying.optimizer.sync)
    first.optimizer.log(loss=3)
    miss(replaying, [first], 1)
    from_snapshot = alone(swarm, mlp(seed=1))

    for late in replaying, from_snapshot:
        late.optimizer.sync()
        assert late.optimizer.metrics == {"loss": 3}


def test_a_checkpoint_holds_those_of_the_last_step_and_of_the_batches_since(swarm):
    learner = alone(swarm, target_batch_size=2 * BATCH)
    for loss in 1, 1, 2:
        step(learner, loss=loss)
    resumed = alone(swarm, run="resumed", target_batch_size=2 * BATCH)
    resumed.optimizer.load_state_dict(through_a_file(learner))

    assert resumed.optimizer.metrics == {"loss": 1}
    step(resumed, loss=4)
    assert resumed.optimizer.metrics == {"loss": 3}


def test_curves_and_credits_outlast_every_leader_that_has_seen_their_start(swarm):
    first = alone(swarm)
    step(first, loss=1)
    second = alone(swarm)
    second.optimizer.sync()
    together(lambda: step(first, loss=2), lambda: step(second, loss=2))
    first.averager._leave(clean=False)
    step(second, loss=3)

    assert run_of(second)["curves"]["loss"]["means"] == [1, 2, 3]
    assert run_of(second)["credits"] == {first.name: 2 * BATCH, second.name: 2 * BATCH}


def test_a_run_that_has_ended_is_still_shown_with_its_last_step(swarm):
    watcher, learner = swarm.trainer("watching"), alone(swarm)
    step(learner, loss=1)
    step(learner, loss=2)
    learner.averager.close()

    ended = wait_until(lambda: watcher.status()["ended_runs"])["default"]
    assert (ended["step"], ended["metrics"], ended["credits"]) == (2, {"loss": 2}, {learner.name: 2 * BATCH})


@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_a_batch_that_a_scaler_has_skipped_does_not_spoil_the_next(swarm, wrap):
    learner = alone(swarm)
    learner.optimizer.log(loss=wrap(math.inf), other=wrap(math.nan))
    step(learner, loss=wrap(2.0))

    assert learner.optimizer.metrics == {"loss": 2}
