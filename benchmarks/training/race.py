"""Trains with one system until the held-out loss reaches a target, and finds what that cost."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.utils import vector_to_parameters

from averager_client.demo._model import Transformer, held_out_loss
from averager_client.demo._text import python_reference
from benchmarks.training.fleet import Board, Fleet, launch

MBIT = 20
LOOK_EVERY_S = 4  # seldom, because scoring takes CPU from the trainers


@dataclass(frozen=True)
class Cost:
    seconds: float
    bytes_sent: float  # by an average host, headers included
    batches: int  # of the first trainer


@dataclass(frozen=True)
class Checkpoint:
    cost: Cost
    weights: np.ndarray


@dataclass(frozen=True)
class Finish:
    """The first checkpoint at the target, or the last one of a run that ran out of time."""

    cost: Cost
    loss: float
    reached: bool
    batch_seconds: float  # the median, over the whole run


def race(system: str, target_loss: float, limit_s: float) -> Finish:
    score = _scorer()
    with launch("benchmarks.training.racer", system, MBIT) as fleet:
        checkpoints = _watch(fleet, lambda newest: score(newest) <= target_loss, limit_s)
    for checkpoint in checkpoints:
        if (loss := score(checkpoint)) <= target_loss:
            break
    return Finish(checkpoint.cost, loss, loss <= target_loss, _batch_seconds([each.cost for each in checkpoints]))


def _batch_seconds(costs: list[Cost]) -> float:
    spans = itertools.pairwise([Cost(0, 0, 0), *costs])
    return statistics.median((end.seconds - start.seconds) / (end.batches - start.batches) for start, end in spans)


def _watch(fleet: Fleet, is_enough: Callable[[Checkpoint], bool], limit_s: float) -> list[Checkpoint]:
    """This only decides when to stop. Each checkpoint carries its own time and bytes."""
    fleet.wait_for("start-0")
    deadline = time.monotonic() + limit_s
    checkpoints = [fleet.wait_for("checkpoint-0")]
    while time.monotonic() < deadline and not is_enough(checkpoints[-1]):
        time.sleep(LOOK_EVERY_S)
        fleet.require_alive()
        checkpoints += _posted(fleet.board, first=len(checkpoints))
    return checkpoints


def _posted(board: Board, first: int) -> list[Checkpoint]:
    names = (f"checkpoint-{number}" for number in itertools.count(first))
    return [board.read(name) for name in itertools.takewhile(board.has, names)]


def _scorer() -> Callable[[Checkpoint], float]:
    model, text = Transformer(), python_reference()

    def score(checkpoint: Checkpoint) -> float:
        vector_to_parameters(torch.tensor(checkpoint.weights), model.parameters())
        return held_out_loss(model, text.held_out)

    return score
