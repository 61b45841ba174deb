"""Race Averager, DDP and hivemind to a held-out loss on 20 Mbit/s links, and weigh our optimizers. Needs root."""

import argparse
import sys
from collections.abc import Callable
from typing import TypeVar

import torch
from rich.console import Console

from benchmarks import hosts
from benchmarks.rounds.fleet import MeasurementError
from benchmarks.training import report
from benchmarks.training.memory import OPTIMIZERS, footprint
from benchmarks.training.race import race
from benchmarks.training.systems import SYSTEMS

T = TypeVar("T")

TABLE_WIDTH = 120
TARGET_LOSS = 2.0
LIMIT_S = 60


def main() -> None:
    options = _parse_options()
    if not hosts.available():
        sys.exit(hosts.available().reason)
    torch.set_num_threads(1)
    console = Console(width=TABLE_WIDTH)
    if finishes := _measure_each(options.systems, lambda system: race(system, options.loss, options.limit)):
        console.print(report.race_table(finishes, options.loss))
    if footprints := _measure_each(options.memory, footprint):
        console.print(report.memory_table(footprints))
    sys.exit(len(finishes) < len(set(options.systems)) or len(footprints) < len(set(options.memory)))


def _measure_each(names: list[str], measure: Callable[[str], T]) -> dict[str, T]:
    """One that fails is reported and left out, so that the others' minutes are not lost."""
    results = {}
    for name in names:
        print(f"{name}: ", end="", file=sys.stderr, flush=True)
        try:
            results[name] = measure(name)
            print("done", file=sys.stderr)
        except MeasurementError as error:
            print(error, file=sys.stderr)
    return results


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--systems", nargs="*", choices=SYSTEMS, default=list(SYSTEMS), help="default: all")
    parser.add_argument("--memory", nargs="*", choices=OPTIMIZERS, default=list(OPTIMIZERS), help="default: all")
    parser.add_argument("--loss", type=float, default=TARGET_LOSS, help="in nats a byte (default: %(default)s)")
    parser.add_argument("--limit", type=float, default=LIMIT_S, help="seconds for each system (default: %(default)s)")
    return parser.parse_args()


if __name__ == "__main__":
    main()
