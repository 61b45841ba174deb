"""How busy a GPU stays, and what it uploads. A sleep stands for its work on a batch, and the gradients are noise."""

import functools
import itertools
import math
import os
import statistics
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
from rich import box
from rich.table import Table

from benchmarks.home.fleet import join, launch
from benchmarks.home.methods import METHODS, Stepping
from benchmarks.rounds.gradients import transformer_shapes
from benchmarks.training.fleet import TRAINERS, Seat
from benchmarks.training.racer import bytes_sent_by_host_of

_BASELINE_S = 5
_WARM_UP_STEPS = 2
_STEPS_A_CYCLE = 2  # so that each of two fragments counts as often as the other


@dataclass(frozen=True)
class Row:
    method: str
    values: int = 10_000_000
    layers: int = 6
    batch_s: float = 0.25
    seconds: float = 45
    slowness: float = 1  # of the last trainer's batches

    @property
    def is_ours(self) -> bool:
        return self.method in METHODS


ROWS = {
    "topk": Row("topk"),
    "powersgd-overlap": Row("powersgd-overlap"),
    "powersgd-wide": Row("powersgd-overlap", layers=3, seconds=30),
    "topk-large": Row("topk", values=100_000_000, batch_s=2.5, seconds=215),
    "topk-slow": Row("topk", slowness=4, seconds=60),
    "topk-slow-target": Row("topk-target", slowness=4),
    "diloco-int8": Row("diloco-int8", seconds=60),
    "powersgd": Row("powersgd", seconds=30),
    "hivemind-delayed": Row("delayed", seconds=60),
}


class Moment(NamedTuple):
    """At which a trainer has a new swarm step."""

    step: int
    batches: int
    seconds: float
    bytes_sent: int


class Result(NamedTuple):
    busy: float
    fewer_bytes: float  # how many times, against fp32 on every batch
    batches_a_step: float


def measure(row: Row) -> list[Result]:
    """For each trainer. Hivemind's are not behind NAT, since its groups need a member that can be dialled."""
    with launch(row.method, functools.partial(train, row=row), behind_nat=row.is_ours) as fleet:
        return [fleet.wait_for(f"result-{index}") for index in range(TRAINERS)]


def tabulate(results: dict[str, list[Result]]) -> Table:
    table = Table("row", "busy", "each trainer", "times fewer bytes", "batches a step", box=box.MARKDOWN)
    for name, each in results.items():
        usual = each[:-1] if ROWS[name].slowness > 1 else each
        busy, fewer_bytes, batches = map(statistics.mean, zip(*usual, strict=True))
        apart = " ".join(f"{result.busy:.0%}" for result in each)
        table.add_row(name, f"{busy:.1%}", apart, f"{fewer_bytes:,.0f}", f"{batches:.1f}")
    return table


def train(seat: Seat, row: Row) -> None:
    """Until it is killed."""
    shapes = transformer_shapes(row.values, row.layers)
    model = torch.nn.ParameterList(_same_everywhere(shapes))
    torch.manual_seed(seat.index)
    noise = torch.randn(max(map(math.prod, shapes)))
    make_inner = functools.partial(torch.optim.AdamW, fused=True)

    def take_batch(stepping: Stepping) -> None:
        time.sleep(row.batch_s * (row.slowness if seat.index == TRAINERS - 1 else 1))
        for parameter in model:  # all gradients share their memory
            parameter.grad = noise[: parameter.numel()].view_as(parameter)
        stepping.step()

    take_batch(alone := Stepping(make_inner(model.parameters()).step))
    seat.meet("baseline")
    started_at, batches = time.monotonic(), 0
    while (seconds := time.monotonic() - started_at) < _BASELINE_S:
        take_batch(alone)
        batches += 1
    del alone
    model.load_state_dict(dict(zip(model.state_dict(), _same_everywhere(shapes), strict=True)))
    if row.is_ours:
        stepping = METHODS[row.method].wrap(model, make_inner(model.parameters()), None, functools.partial(join, seat))
    else:
        from benchmarks.home import hivemind

        stepping = hivemind.delayed(seat, model, make_inner)
    seat.meet("start")
    end, moments = time.monotonic() + row.seconds, [Moment(0, 0, 0, 0)]
    for count in itertools.count(1):
        take_batch(stepping)
        if (step := stepping.swarm_step()) > moments[-1].step:
            moments.append(Moment(step, count, time.monotonic(), bytes_sent_by_host_of(os.getpid())))
        if time.monotonic() > end and (result := _result_of(moments, seconds / batches, sum(map(math.prod, shapes)))):
            seat.board.post(f"result-{seat.index}", result)


def _same_everywhere(shapes: list[tuple[int, ...]]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _result_of(moments: list[Moment], baseline_s: float, values: int) -> Result | None:
    """Over whole cycles after the warm-up, once there is one."""
    warm = [moment for moment in moments if moment.step >= _WARM_UP_STEPS]
    if not (ends := [moment for moment in warm[1:] if (moment.step - warm[0].step) % _STEPS_A_CYCLE == 0]):
        return None
    steps, batches, seconds, bytes_sent = (last - first for first, last in zip(warm[0], ends[-1], strict=True))
    return Result(batches * baseline_s / seconds, 4 * values * batches / bytes_sent, batches / steps)
