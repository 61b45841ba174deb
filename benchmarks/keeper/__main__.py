"""Measure what a keeper adds to a step, its memory, its disk, and a newcomer's download from it. Needs root."""

import argparse
import sys

from rich.console import Console

from benchmarks import hosts
from benchmarks.keeper import disk, memory, report, steps
from benchmarks.keeper.rows import ROWS, STUDIES
from benchmarks.rounds.fleet import MeasurementError

TABLE_WIDTH = 160

_STUDIES = {
    "steps": (steps.measure, report.of_steps),
    "memory": (memory.measure, report.of_memory),
    "disk": (disk.measure, report.of_disk),
}


def main() -> None:
    options, failed = _parse_options(), False
    if not hosts.available():
        sys.exit(hosts.available().reason)
    for study in options.studies:
        (measure, tables_of), results = _STUDIES[study], {}
        for row in (ROWS[name] for name in options.rows if study in ROWS[name].studies):
            print(f"{study}, {row.name}: ", end="", file=sys.stderr, flush=True)
            try:
                results[row] = measure(row)
                print(results[row], file=sys.stderr)
            except MeasurementError as error:
                print(error, file=sys.stderr)
                failed = True
        if results:
            Console(width=TABLE_WIDTH).print(*tables_of(results))
    sys.exit(failed)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.keeper", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES, help="default: all")
    return parser.parse_args()


if __name__ == "__main__":
    main()
