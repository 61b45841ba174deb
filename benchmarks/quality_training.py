"""One training run, through Averager or through PyTorch's PowerSGD hook.

A seed fixes the starting weights and every trainer's batches, so runs differ only in how gradients travel.
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from averager_client import Averager
from benchmarks.quality_tasks import Task

CODECS = ("fp32", "fp16", "bf16", "int8", "powersgd:4", "powersgd:4+bf16", "powersgd:4+fp16", "powersgd:1")
TRAINERS = 4
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Outcome:
    score: float
    bytes_a_step: float  # what the average trainer sends


def train_with_averager(task: Task, seed: int, codec: str, trainers: int = TRAINERS) -> Outcome:
    """Trainers have their own peers, batches and error buffers. Replicas would be equal, so one serves."""
    model = starting_model(task, seed)
    parameters = list(model.parameters())
    optimizer, schedule = task.optimizer(model)
    streams = [batches_of(task, seed, index) for index in range(trainers)]
    bytes_sent = 0
    with ExitStack() as stack:
        averagers = _start_averagers(stack, codec, trainers)
        for _ in range(task.steps):
            gradients = [torch.autograd.grad(model(next(stream)), parameters) for stream in streams]
            bytes_sent += _average(averagers, gradients)
            for parameter, mean in zip(parameters, gradients[0], strict=True):
                parameter.grad = mean
            optimizer.step()
            schedule.step()
    return Outcome(task.score(model), bytes_sent / task.steps / trainers)


def _start_averagers(stack: ExitStack, codec: str, trainers: int) -> list[Averager]:
    averagers: list[Averager] = []
    for index in range(trainers):
        averager = Averager(
            name=f"trainer-{index}",
            compression=codec,
            join=averagers[0].address if averagers else (),
            min_trainers=trainers,
            timeout=TIMEOUT_SECONDS,
        )
        averagers.append(stack.enter_context(averager))
    return averagers


def _average(averagers: list[Averager], gradients: list[tuple[Tensor, ...]]) -> int:
    futures = [averager.average_async(own) for averager, own in zip(averagers, gradients, strict=True)]
    bytes_sent = sum(future.result().bytes_sent for future in futures)
    if not all(all(map(torch.equal, gradients[0], other)) for other in gradients[1:]):
        raise RuntimeError("trainers left a round with different means, so one model cannot stand for all")
    return bytes_sent


class TorchTrainers:
    """Processes for DistributedDataParallel on gloo, kept between runs since importing torch is slow."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(TRAINERS, multiprocessing.get_context("spawn"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def train(self, task: Task, seed: int, rank: int) -> Outcome:
        with tempfile.TemporaryDirectory() as directory:
            store = Path(directory, "store").as_uri()
            futures = [self._pool.submit(_join_and_train, store, task, seed, rank, i) for i in range(TRAINERS)]
            first, *_ = [future.result() for future in futures]
        return first


def _join_and_train(store: str, task: Task, seed: int, rank: int, index: int) -> Outcome:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    distributed.init_process_group("gloo", store, timeout, world_size=TRAINERS, rank=index)
    try:
        return _train_with_hook(task, seed, rank, index)
    finally:
        distributed.destroy_process_group()


def _train_with_hook(task: Task, seed: int, rank: int, index: int) -> Outcome:
    model = starting_model(task, seed)
    # One bucket, since the hook starts collectives from callbacks and gloo needs them in one order.
    replica = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=100)
    state = PowerSGDState(None, rank, start_powerSGD_iter=2, random_seed=seed)  # the earliest that it allows
    replica.register_comm_hook(state, powerSGD_hook)
    optimizer, schedule = task.optimizer(model)
    batches = batches_of(task, seed, index)
    for _ in range(task.steps):
        optimizer.zero_grad()
        replica(next(batches)).backward()
        optimizer.step()
        schedule.step()
    return Outcome(task.score(model), _hook_bytes_a_step(state))


def _hook_bytes_a_step(state: PowerSGDState) -> float:
    """gloo counts no bytes, so this is the payload of a ring all-reduce of the hook's float32 values."""
    values = state.total_numel_after_compression / (state.iter - state.start_powerSGD_iter)
    return 4 * values * 2 * (TRAINERS - 1) / TRAINERS


def starting_model(task: Task, seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return task.model()


def batches_of(task: Task, seed: int, trainer: int) -> Iterator[Any]:
    return task.batches(1000 * seed + trainer)
