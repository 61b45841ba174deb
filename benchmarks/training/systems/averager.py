"""Averager, through its public interface, with TLS."""

from collections.abc import Callable
from functools import partial

import torch

from averager_client import Averager, DiLoCo, SwarmOptimizer
from benchmarks.training.fleet import TRAINERS, Seat
from benchmarks.training.recipe import BATCH_SIZE, POWERSGD_RANK, Recipe
from benchmarks.training.systems import Train

PORT = 7700


def join(seat: Seat, compression: str) -> Averager:
    """Returns once all trainers have found each other."""
    averager = Averager(
        compression=compression,
        min_trainers=TRAINERS,
        secret=seat.secret,
        listen=f"{seat.ip}:{PORT}",
        join=f"{seat.ips[0]}:{PORT}",
    )
    averager.average([torch.zeros(1)], key="hello")
    return averager


def _connect(seat: Seat, recipe: Recipe, compression: str, wrap: Callable[..., SwarmOptimizer | DiLoCo]) -> Train:
    averager = join(seat, compression)
    optimizer = wrap(recipe.model, recipe.inner, averager, batch_size=BATCH_SIZE, scheduler=recipe.scheduler)

    def train(batch: torch.Tensor) -> bool:
        before = optimizer.swarm_step
        recipe.backward(batch)
        optimizer.step()
        return optimizer.swarm_step > before

    return train


fp16 = partial(_connect, compression="fp16", wrap=SwarmOptimizer)
int8 = partial(_connect, compression="int8", wrap=SwarmOptimizer)
powersgd = partial(_connect, compression=f"powersgd:{POWERSGD_RANK}+fp16", wrap=SwarmOptimizer)
# The best of seven settings tried. The default outer step overshoots in so short a run.
diloco = partial(_connect, compression="int8", wrap=partial(DiLoCo, local_steps=10, outer_lr=0.5, outer_momentum=0.5))
