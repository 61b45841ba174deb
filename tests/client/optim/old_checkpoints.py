"""Checkpoints that every later release must load. Run this module once for each new format version."""

import functools
from pathlib import Path

import torch
from torch import nn

from averager_client import Averager, DiLoCo, SwarmOptimizer
from tests.client.optim.learners import BATCH, WIDTH, Learner, adamw, seeded

FOLDER = Path(__file__).with_name("checkpoints")
KINDS = {
    "swarm": functools.partial(SwarmOptimizer, target_batch_size=2 * BATCH),
    "diloco": functools.partial(DiLoCo, local_steps=2),
}


def make_learner(averager, kind):
    model = seeded(
        lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4))
    )
    schedule = functools.partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=10)
    return Learner(averager, model, adamw, kind=KINDS[kind], schedule=schedule)


def take_steps(learner, steps):
    for step in steps:  # no random numbers, whose streams may change
        scattered = (torch.arange(BATCH * WIDTH) + 999 * step) ** 2 % 257
        learner.step(scattered.view(BATCH, WIDTH) / 128 - 1)


def write(kind):
    with Averager(min_trainers=1, compression="powersgd:2") as averager:
        learner = make_learner(averager, kind)
        take_steps(learner, range(5))  # two swarm steps and half of a third
        state = learner.optimizer.state_dict()
        take_steps(learner, range(5, 8))
    with (FOLDER / f"{kind}-{state['version']}.pt").open("xb") as file:
        torch.save({"state": state, "three batches later": dict(learner.model.state_dict())}, file)


if __name__ == "__main__":
    for kind in KINDS:
        write(kind)
