"""Time averaging rounds of Averager, gloo and hivemind on the same tensors and links. Needs root."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

from rich.console import Console

from benchmarks import hosts
from benchmarks.rounds import report
from benchmarks.rounds.fleet import MeasurementError
from benchmarks.rounds.measure import measure
from benchmarks.rounds.rows import ROWS
from benchmarks.rounds.studies import STUDIES
from benchmarks.rounds.systems import OURS, SYSTEMS

TABLE_WIDTH = 160


def main() -> None:
    options = _parse_options()
    if not hosts.available():
        sys.exit(hosts.available().reason)
    plan = [
        (ROWS[name], system)
        for name in options.rows
        if name in ROWS
        for system in (OURS, *ROWS[name].rivals)
        if system in options.systems
    ]
    results: report.Results = defaultdict(dict)
    failed = False
    for row, system in plan:
        print(f"{row.title}, {system}: ", end="", file=sys.stderr, flush=True)
        try:
            results[row.name][system] = measure(system, row, options.rounds)
            print(f"{results[row.name][system].median_s:.3f} s", file=sys.stderr)
        except MeasurementError as error:
            print(error, file=sys.stderr)
            failed = True
    if results:
        Console(width=TABLE_WIDTH).print(report.table(results))
    if options.plot:
        from benchmarks.rounds.plot import plot

        plot(results, options.plot)
    for name in STUDIES.keys() & options.rows:
        STUDIES[name]()
    sys.exit(failed)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.rounds",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {row.name:<12}{row.title}" for row in ROWS.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    names = [*ROWS, *STUDIES]
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=names,
        default=names,
        metavar="ROW",
        help=f"default: all, and the studies {' and '.join(STUDIES)}",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the rows that have a rival")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, help="default: all")
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds (default: %(default)s)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


if __name__ == "__main__":
    main()
