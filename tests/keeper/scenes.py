"""What the tests of kept runs share."""

import functools

import torch

from averager.config.address import parse_destination
from averager_client import DiLoCo, SwarmOptimizer
from tests.client.optim.learners import Learner, adamw, mlp
from tests.support import together, wait_until

RUN = "default"
KINDS = {"swarm": {"kind": SwarmOptimizer}, "diloco": {"kind": DiLoCo, "local_steps": 1}}

decay = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)


class Homemade(torch.optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.99)


def keeping(swarm, folder, **settings):
    return swarm.server(**{"keep": [RUN], "state_dir": folder, **settings})


def learner(swarm, server, seed=0, *, model=mlp, inner=adamw, trainer=None, **options):
    """It joins through the server, and by default needs one other."""
    averager = swarm.trainer(**{"join": server.address, "min_trainers": 2, "compression": "fp32", **(trainer or {})})
    return Learner(averager, model(seed), inner, **options)


def pair(swarm, server, seed=0, **options):
    learners = [learner(swarm, server, seed, **options) for _ in range(2)]
    sync(*learners)
    return learners


def sync(*learners):
    together(*(own.optimizer.sync for own in learners))


def leave(*learners):
    together(*(own.averager.close for own in learners))


def contents_of(server):
    return server.keepers[0].store.contents


def wait_until_kept(server, step):
    wait_until(lambda: contents_of(server).head.step == step, f"the keeper has saved step {step}")


def address_of(server):
    return parse_destination(server.address, "ADDR")


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
