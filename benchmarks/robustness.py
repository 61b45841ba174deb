"""The classifier's accuracy under each reduction when two of eight trainers are bad: `make bench-robustness`."""

import argparse
import statistics
from collections.abc import Callable
from contextlib import ExitStack

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from averager_client import Averager
from benchmarks.quality_tasks import Digits, Task
from benchmarks.quality_training import TIMEOUT_SECONDS, batches_of, starting_model

TRAINERS, BAD = 8, 2
SETTINGS = [("mean", "fp16"), ("clipped", "fp16"), ("median", "fp16"), ("clipped", "powersgd:4")]

# What a bad trainer makes of each tensor of its true gradient, and the weight that it claims.
Fault = tuple[Callable[[torch.Tensor, torch.Generator], torch.Tensor], float]
FAULTS: dict[str, Fault] = {
    "nobody bad": (lambda gradient, _: gradient, 1),
    "scaled by 1e6": (lambda gradient, _: gradient * 1e6, 1),
    "signs flipped": (lambda gradient, _: -gradient, 1),
    "noise": (lambda gradient, generator: torch.randn(gradient.shape, generator=generator), 1),
    "weight 1e9": (lambda gradient, _: gradient, 1e9),
    "flipped, weight 1e9": (lambda gradient, _: -gradient, 1e9),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    task, table = Digits(), Table("accuracy, % (range)", *map(", ".join, SETTINGS), box=box.SIMPLE_HEAD)
    for name, fault in FAULTS.items():
        scores = [[train(task, seed, *setting, fault) for seed in seeds] for setting in SETTINGS]
        table.add_row(name, *map(_cell, scores))
    Console(width=120).print(table)


def train(task: Task, seed: int, reduction: str, codec: str, fault: Fault) -> float | None:
    """None if the model diverged. Replicas would be equal, so one serves."""
    model, generator = starting_model(task, seed), torch.Generator().manual_seed(seed)
    parameters, (optimizer, schedule) = list(model.parameters()), task.optimizer(model)
    streams = [batches_of(task, seed, index) for index in range(TRAINERS)]
    spoil, weights = fault[0], [fault[1]] * BAD + [1] * (TRAINERS - BAD)
    with ExitStack() as stack:
        averagers = _start_averagers(stack, reduction, codec)
        for _ in range(task.steps):
            gradients = [torch.autograd.grad(model(next(stream)), parameters) for stream in streams]
            gradients[:BAD] = [tuple(spoil(tensor, generator) for tensor in own) for own in gradients[:BAD]]
            if not all(tensor.abs().max() < 1e30 for own in gradients for tensor in own):
                return None
            calls = zip(averagers, gradients, weights, strict=True)
            for future in [averager.average_async(own, weight=weight) for averager, own, weight in calls]:
                future.result()
            for parameter, mean in zip(parameters, gradients[-1], strict=True):
                parameter.grad = mean
            optimizer.step()
            schedule.step()
    return task.score(model)


def _start_averagers(stack: ExitStack, reduction: str, codec: str) -> list[Averager]:
    """On one peer, which is quicker than eight and reduces in the same way."""
    options = {"reduction": reduction, "compression": codec, "min_trainers": TRAINERS, "timeout": TIMEOUT_SECONDS}
    first = stack.enter_context(Averager(name="0", **options))
    return [
        first,
        *(stack.enter_context(Averager(name=str(n), peer=first.address, **options)) for n in range(1, TRAINERS)),
    ]


def _cell(scores: list[float | None]) -> str:
    if None in scores:
        return f"diverged in {scores.count(None)} of {len(scores)}"
    return f"{statistics.mean(scores):.1f} ({min(scores):.1f}–{max(scores):.1f})"


if __name__ == "__main__":
    main()
