"""Learners whose steps travel while they train."""

import torch
from torch import nn

from averager_client import DiLoCo
from tests import hardware
from tests.client.optim.learners import Learner, assert_same, plain_sgd
from tests.support import wait_until

PLAIN_OUTER = {"kind": DiLoCo, "outer_lr": 1.0, "outer_momentum": 0.0}


def dials():
    """With two fragments the first step carries "a", and the second "b" and "c"."""
    sizes = {"a": 3, "b": 2, "c": 1}
    return nn.ParameterDict({name: torch.zeros(size, device=hardware.device) for name, size in sizes.items()})


def adder(averager, **options):
    """Its weights add up what it is pushed, so they show what was lost or counted twice."""
    return Learner(averager, dials(), lambda p: plain_sgd(p, maximize=True), **PLAIN_OUTER | options)


def shown(learner):
    return {name: parameter[0].item() for name, parameter in learner.model.items()}


def agreed(learner):
    with learner.optimizer.shared_weights():
        return shown(learner)


def arrive(*learners):
    """Waits until their rounds have ended, without applying them."""
    for learner in learners:
        wait_until(lambda own=learner: own.optimizer._life.started[1]._flight.has_ended, "its round has ended")


def settle(*learners):
    for learner in learners:
        learner.optimizer.sync()


def assert_agreed(*learners):
    """What the run shares is equal, bit for bit, and is what `shared_weights()` shows."""
    states = []
    for learner in learners:
        with learner.optimizer.shared_weights():
            model = {name: tensor.clone() for name, tensor in learner.model.state_dict().items()}
        states.append([model, {part: learner.shared[part] for part in ("history", "weights", "outer", "buffers")}])
    for state in states[1:]:
        assert_same(states[0], state)
