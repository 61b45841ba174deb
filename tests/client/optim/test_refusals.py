"""Wrong arguments, and trainers that do not fit their run."""

import functools

import pytest
import torch
from torch.optim import lr_scheduler

from averager_client import ConfigError, DiLoCo, MismatchError, PeerError, RunEnded, SwarmOptimizer
from tests.client.optim.learners import BATCH, Learner, adamw, alone, assert_identical, batch, mlp, sgd, train
from tests.support import start, wait_until_offered


def split_at(index):
    def inner(parameters):
        parameters = list(parameters)
        return sgd([{"params": parameters[:index]}, {"params": parameters[index:]}])

    return inner


@pytest.mark.parametrize(
    ("usual", "odd", "hidden", "message"),
    [
        ({}, {}, 65, r"'0\.bias' has shape \(65,\) here, and \(64,\) there"),
        ({}, {"inner": adamw}, 64, "AdamW.* here, .*SGD.* there"),
        ({"inner": split_at(2)}, {"inner": split_at(1)}, 64, r"\[1, 3\].* here, .*\[2, 2\].* there"),
        ({}, {"target_batch_size": BATCH}, 64, "target_batch_size=8.* here, .*target_batch_size=None.* there"),
        ({}, {"kind": functools.partial(DiLoCo, local_steps=1)}, 64, "DiLoCo.* here, .*SwarmOptimizer.* there"),
    ],
    ids=["shapes", "inner optimizer", "groups", "target", "kind"],
)
def test_a_trainer_that_does_not_fit_is_refused_and_the_others_go_on(swarm, usual, odd, hidden, message):
    learners = [Learner(averager, **usual) for averager in swarm.trainers(2, patience=3600)]
    train(learners, 1)
    stranger = Learner(swarm.trainer(), mlp(hidden=hidden), **odd)
    refused = start(stranger.step, batch(0))
    wait_until_offered(stranger.averager)
    train(learners, 2)
    with pytest.raises(MismatchError, match=message):
        refused.result()
    assert learners[0].optimizer.swarm_step == 3
    assert_identical(*learners)


def test_the_last_trainer_is_told_that_the_run_has_ended(swarm):
    learners = [Learner(averager) for averager in swarm.trainers(2, patience=0.05)]
    train(learners, 1)
    learners[1].averager.close()
    with pytest.raises(RunEnded):
        learners[0].step(batch(1))
    with pytest.raises(PeerError, match="closed"):
        learners[1].step(batch(1))


def test_an_averager_serves_its_newest_optimizer(swarm):
    old = alone(swarm)
    train([old], 1)
    new = Learner(old.averager)
    for call in (old.optimizer.step, old.optimizer.sync, lambda: old.optimizer.load_state_dict(new.shared)):
        with pytest.raises(ConfigError, match="A newer optimizer has taken over"):
            call()
    train([new], 1)
    assert new.optimizer.swarm_step == 1


def test_wrong_arguments_are_refused_at_once(swarm):
    model = mlp()
    inner = sgd(model.parameters())
    usual = {"model": model, "inner": inner, "averager": swarm.trainer(), "batch_size": BATCH}
    frozen = mlp().requires_grad_(False)
    refusals = [
        (SwarmOptimizer, {"model": model.parameters()}, "model must be an instance of Module, found generator"),
        (SwarmOptimizer, {"inner": torch.optim.SGD}, "inner must be an instance of Optimizer"),
        (SwarmOptimizer, {"averager": "127.0.0.1:7700"}, "averager must be an instance of Averager"),
        (SwarmOptimizer, {"inner": torch.optim.LBFGS(model.parameters())}, "LBFGS cannot be the inner optimizer"),
        (SwarmOptimizer, {"inner": SwarmOptimizer(**usual)}, "SwarmOptimizer cannot be the inner optimizer"),
        (SwarmOptimizer, {"model": mlp()}, "4 of the inner optimizer's parameters are not the model's"),
        (SwarmOptimizer, {"model": frozen, "inner": sgd(frozen.parameters())}, "no parameter that requires"),
        (SwarmOptimizer, {"scheduler": lr_scheduler.ReduceLROnPlateau(inner)}, "step it yourself"),
        (SwarmOptimizer, {"scheduler": lr_scheduler.StepLR}, "built on the inner optimizer"),
        (SwarmOptimizer, {"batch_size": 0}, "batch_size must be"),
        (SwarmOptimizer, {"target_batch_size": 0.5}, "target_batch_size must be"),
        (SwarmOptimizer, {"max_grad_norm": 0}, "max_grad_norm must be"),
        (DiLoCo, {"local_steps": 0}, "local_steps must be"),
        (DiLoCo, {"outer_lr": float("nan")}, "outer_lr must be"),
        (DiLoCo, {"outer_momentum": 1.5}, "outer_momentum must be"),
    ]
    for kind, wrong, message in refusals:
        with pytest.raises(ConfigError, match=message):
            kind(**usual | wrong)


def test_it_is_a_torch_optimizer_whose_parameters_are_fixed(swarm):
    learner = alone(swarm)
    optimizer, steps = learner.optimizer, []
    optimizer.register_step_post_hook(lambda *_: steps.append(optimizer.swarm_step))
    train([learner], 1)

    assert steps == [1]
    assert optimizer.param_groups is learner.inner.param_groups
    assert optimizer.state is learner.inner.state
    with pytest.raises(ConfigError, match="parameters are fixed"):
        optimizer.add_param_group({"params": [torch.zeros(1)]})
