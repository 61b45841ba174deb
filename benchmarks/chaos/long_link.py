"""Times rounds of 10 MB between two peers, over 20 Mbit/s and a round trip of 100 ms. Needs root.

python -m benchmarks.chaos.long_link
"""

import contextlib
import secrets
import sys
import tempfile
from pathlib import Path

from benchmarks import hosts
from benchmarks.chaos.outcomes import Outcome, violations
from benchmarks.chaos.processes import Place, until
from benchmarks.chaos.trainer import TrainerProcess

MEGABYTES, MBIT, ROUND_TRIP_MS = 10, 20, 100
ROUNDS = 4


def measure() -> list[Outcome]:
    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pair = stack.enter_context(hosts.network(2, round_trip_ms=ROUND_TRIP_MS))
        options = {"listen": "0.0.0.0:7700", "join": pair[0].ip, "secret": secrets.token_hex(24)}
        trainers = []
        for name, host in zip(("ada", "bob"), pair, strict=True):
            host.shape(MBIT)
            trainers.append(TrainerProcess(Place(logs / f"{name}.log", host), name, **options))
            stack.callback(trainers[-1].kill)
        until(lambda: all(len(trainer.company) == 2 for trainer in trainers), "the two to meet")
        for trainer in trainers:
            trainer.begin(ROUNDS, values=MEGABYTES * 10**6 // 4)
        for number in range(ROUNDS):
            until(lambda number=number: all(trainer.outcomes[number:] for trainer in trainers), "a round to end")
        return [outcome for trainer in trainers for outcome in trainer.outcomes]


def main() -> None:
    if not hosts.available():
        sys.exit(hosts.available().reason)
    outcomes = measure()
    if problems := violations(outcomes) + [outcome.error for outcome in outcomes if outcome.error]:
        sys.exit("\n".join(problems))
    seconds = [max(call.seconds for call in outcomes[number::ROUNDS]) for number in range(ROUNDS)]
    print(f"Seconds a round: {', '.join(f'{s:.2f}' for s in seconds)}. The link allows {8 * MEGABYTES / MBIT:.2f}.")


if __name__ == "__main__":
    main()
