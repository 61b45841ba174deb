"""Kills, freezes and cuts off the peers of a swarm at work, and checks every result. Needs root.

Exits with 1 if any result was wrong, or any trainer printed a traceback.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import hosts
from benchmarks.chaos import storm
from benchmarks.chaos.report import report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="for how long faults strike (default: 10)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults (default: 0)")
    arguments = parser.parse_args()
    if not hosts.available():
        parser.error(hosts.available().reason)

    logs = Path(tempfile.mkdtemp(prefix="averager-chaos-"))
    print(f"Each trainer's log and results are in {logs}", file=sys.stderr)
    record = storm.run(60 * arguments.minutes, arguments.seed, logs)
    print(report(record))
    return 1 if record.violations or record.crashes else 0


if __name__ == "__main__":
    sys.exit(main())
