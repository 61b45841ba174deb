"""Quality against bytes sent, for every codec and for PyTorch's PowerSGD hook: `make bench-quality`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from benchmarks.quality_report import Row, plot, tabulate
from benchmarks.quality_tasks import Digits, Language, Task
from benchmarks.quality_training import CODECS, Outcome, TorchTrainers, train_with_averager

HOOK_RANKS = (4, 1)


def main(
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each codec on each task.")] = 3,
    image: Annotated[Path, typer.Option(help="Where the plot goes.")] = Path("docs/images/quality.png"),
) -> None:
    """Train a classifier and a language model with every codec, and compare them with exact averaging."""
    torch.set_num_threads(1)
    console = Console(emoji=False, width=110)
    results: dict[Task, list[Row]] = {}
    with TorchTrainers() as torch_trainers:
        for task in (Digits(), Language()):
            results[task] = list(_measure(task, seeds, torch_trainers))
            console.print(tabulate(task, results[task]))
    plot(results, image)
    console.print(f"Plotted in {image}", markup=False)


def _measure(task: Task, seeds: int, torch_trainers: TorchTrainers) -> Iterator[Row]:
    methods: dict[str, Callable[[Task, int], Outcome]] = {
        **{codec: partial(train_with_averager, codec=codec) for codec in CODECS},
        **{f"PyTorch's hook, rank {rank}": partial(torch_trainers.train, rank=rank) for rank in HOOK_RANKS},
    }
    for method, train in methods.items():
        typer.echo(f"{task.title}: {method}", err=True)
        yield Row(method, [train(task, seed) for seed in range(seeds)])


if __name__ == "__main__":
    typer.run(main)
