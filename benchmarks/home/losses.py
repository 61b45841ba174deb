"""The loss after a fixed number of batches. Four real trainers share one process, so their links play no part."""

import dataclasses
import functools
import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import torch
from rich import box
from rich.table import Table
from torch.optim.lr_scheduler import CosineAnnealingLR

from averager_client import Averager
from averager_client._optim.flight import Flight
from benchmarks.home import task
from benchmarks.home.methods import LOCAL_STEPS, METHODS, Stepping
from benchmarks.training.fleet import TRAINERS

BATCHES_A_FLIGHT = 4  # a second, at the batch time of `busy.py`


class Row(NamedTuple):
    method: str
    learning_rate: float = task.LEARNING_RATE
    local_steps: int = LOCAL_STEPS
    batches: int = 1200


_OUTER = "diloco", "diloco-defaults"
ROWS = {
    "codecs": [Row(method) for method in ("alone", "exact", "int4", "stale", *_OUTER)],
    "topk": [Row("topk"), Row("topk-faster"), Row("diloco", batches=3600), Row("topk", batches=3600)],
    "outer": [
        *(Row(method, rate) for rate in (2e-3, 6e-4) for method in ("alone", *_OUTER)),
        *(Row(method, local_steps=100) for method in _OUTER),
    ],
}


def measure(rows: list[Row], seeds: int) -> Iterator[tuple[Row, list[float]]]:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        runs = {row: [pool.submit(train, row, seed) for seed in range(seeds)] for row in rows}
        yield from ((row, [run.result() for run in each]) for row, each in runs.items())


def tabulate(results: dict[Row, list[float]]) -> Table:
    table = Table("method", "batches", "inner rate", "local steps", "held-out loss", "each seed", box=box.MARKDOWN)
    for row, losses in results.items():
        method, each = METHODS[row.method], " ".join(f"{loss:.3f}" for loss in losses)
        local_steps = str(row.local_steps) if "local_steps" in method.options else ""
        table.add_row(
            method.title,
            str(row.batches),
            f"{row.learning_rate:g}",
            local_steps,
            f"{statistics.mean(losses):.3f}",
            each,
        )
    return table


def train(row: Row, seed: int) -> float:
    torch.set_num_threads(1)
    method = METHODS[row.method]
    if "local_steps" in method.options:
        method = dataclasses.replace(method, options=method.options | {"local_steps": row.local_steps})
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Flight, "has_ended", property(_has_flown_long_enough)))
        join, pool = functools.partial(_join, stack, []), stack.enter_context(ThreadPoolExecutor(TRAINERS))
        models, inners = zip(
            *(task.fresh(seed, row.learning_rate) for _ in range(TRAINERS if method.kind else 1)), strict=True
        )
        steppings = [
            method.wrap(m, i, CosineAnnealingLR(i, row.batches), join) for m, i in zip(models, inners, strict=True)
        ]
        streams = [task.batches(seed, index) for index in range(len(models))]
        for _ in range(row.batches):
            for model, stream in zip(models, streams, strict=True):
                model.zero_grad()
                model(next(stream)).backward()
            list(pool.map(_step, steppings))
        steppings[0].sync()
        with steppings[0].shared_weights():
            return task.score(models[0])


def _step(stepping: Stepping) -> None:
    stepping.step()


def _join(stack: ExitStack, averagers: list[Averager], compression: str) -> Averager:
    """The first trainer's peer reduces everything, as the server does for trainers behind NAT."""
    others = {"join": averagers[0].address, "outbound_only": True} if averagers else {}
    options = {"name": f"trainer-{len(averagers)}", "min_trainers": TRAINERS, "timeout": 60, **others}
    averagers.append(stack.enter_context(Averager(compression=compression, **options)))
    return averagers[-1]


def _has_flown_long_enough(flight: Flight) -> bool:
    """It is asked once a batch. On loopback a mean would otherwise arrive at once."""
    asked = vars(flight)["asked"] = vars(flight).get("asked", 0) + 1
    return bool(asked >= BATCHES_A_FLIGHT)
