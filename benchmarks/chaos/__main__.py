"""Kills, freezes and cuts off the peers of a swarm at work, and checks every result. Needs root.

Exits with 1 if any result was wrong, or any process printed a traceback.
"""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

from benchmarks import hosts
from benchmarks.chaos import report, storm
from benchmarks.chaos.kept import report as kept_report
from benchmarks.chaos.kept import storm as kept_storm
from benchmarks.chaos.kept import trainer

STORMS = {
    "rounds": (storm.run, report.report),
    "kept": (functools.partial(kept_storm.run, train=trainer.train), kept_report.report),
    "streaming": (functools.partial(kept_storm.run, train=trainer.stream), kept_report.report),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--storms", nargs="+", choices=STORMS, default=list(STORMS), help="default: all")
    parser.add_argument("--minutes", type=float, default=10, help="for how long each storm lasts (default: 10)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults (default: 0)")
    arguments = parser.parse_args()
    if not hosts.available():
        parser.error(hosts.available().reason)

    failed = False
    for run, describe in (STORMS[name] for name in arguments.storms):
        logs = Path(tempfile.mkdtemp(prefix="averager-chaos-"))
        print(f"Each process's log and results are in {logs}", file=sys.stderr)
        record = run(60 * arguments.minutes, arguments.seed, logs)
        print(describe(record), end="\n\n", flush=True)
        failed |= bool(record.violations or record.crashes)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
