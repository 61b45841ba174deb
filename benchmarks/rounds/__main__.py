"""Time averaging rounds of Averager, gloo and hivemind on the same tensors and links. Needs root."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from benchmarks import hosts
from benchmarks.releases import RELEASES, ReleaseError
from benchmarks.rounds import report
from benchmarks.rounds.fleet import MeasurementError
from benchmarks.rounds.measure import Measurement, measure, pooled
from benchmarks.rounds.rows import ROWS, Row
from benchmarks.rounds.studies import STUDIES
from benchmarks.rounds.systems import AVERAGERS, SYSTEMS

TABLE_WIDTH = 160


def main() -> None:
    options = _parse_options()
    if not hosts.available():
        sys.exit(hosts.available().reason)
    results: report.Results = defaultdict(dict)
    taken: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
    failed = False
    for row, system in _plan(options):
        print(f"{row.title}, {system}: ", end="", file=sys.stderr, flush=True)
        try:
            taken[row.name, system].append(measurement := measure(system, row, options.rounds))
            results[row.name][system] = pooled(taken[row.name, system])
            print(f"{measurement.median_s:.3f} s", file=sys.stderr)
        except (MeasurementError, ReleaseError) as error:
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


def _plan(options: argparse.Namespace) -> Iterator[tuple[Row, str]]:
    """Every other repeat runs backwards, so that a machine whose speed drifts favours no system."""
    for row in (ROWS[name] for name in options.rows if name in ROWS):
        systems = [system for system in (*AVERAGERS, *row.rivals) if system in options.systems]
        for repeat in range(options.repeats):
            yield from ((row, system) for system in (reversed(systems) if repeat % 2 else systems))


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.rounds",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {row.name:<14}{row.title}" for row in ROWS.values()),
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
    parser.add_argument(
        "--systems", nargs="+", choices=[*SYSTEMS, *RELEASES], default=SYSTEMS, help="default: all but earlier releases"
    )
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds (default: %(default)s)")
    parser.add_argument(
        "--repeats",
        type=int,
        default=1,
        help="measure the systems in turn this often, and pool their rounds (default: %(default)s)",
    )
    options = parser.parse_args()
    if min(options.rounds, options.repeats) < 1:
        parser.error("--rounds and --repeats must be at least 1")
    return options


if __name__ == "__main__":
    main()
