"""DistributedDataParallel on gloo, with torch's own compression hooks. It has no TLS."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks.training.fleet import TRAINERS, Seat
from benchmarks.training.recipe import POWERSGD_RANK, Recipe
from benchmarks.training.systems import Train


def fp16(seat: Seat, recipe: Recipe) -> Train:
    return _connect(seat, recipe, fp16_compress_hook, state=None)


def powersgd(seat: Seat, recipe: Recipe) -> Train:
    # It starts with plain all-reduces: 1,000 by default, and 2 at the least.
    state = PowerSGDState(None, matrix_approximation_rank=POWERSGD_RANK, start_powerSGD_iter=2)
    return _connect(seat, recipe, powerSGD_hook, state)


def _connect(seat: Seat, recipe: Recipe, hook: Callable[..., Any], state: object) -> Train:
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    store = (seat.board.directory / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=seat.index, world_size=TRAINERS)
    model = DistributedDataParallel(recipe.model)
    model.register_comm_hook(state, hook)
    parallel = dataclasses.replace(recipe, model=model)

    def train(batch: torch.Tensor) -> bool:
        parallel.backward(batch)
        parallel.update()
        return True

    return train
