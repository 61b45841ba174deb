"""Times one system in one row: rounds in lockstep, each checked against the true mean."""

import statistics
from dataclasses import dataclass

from benchmarks.rounds.fleet import MeasurementError, fleet_for
from benchmarks.rounds.rows import Row
from benchmarks.rounds.systems import AVERAGERS

TOLERANCE = 0.005  # Of the largest value. Summing in fp16, as gloo does, costs about 0.001.


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]  # For each round, from "go" until the last peer held the mean.
    error: float  # The worst of any value, peer and round, as a fraction of the largest value.
    bytes_sent: float  # By an average trainer's host in an average round, headers included.
    extra_memory_bytes: int  # The worst peer's peak, warm-up included, above what it held on connecting.

    @property
    def median_s(self) -> float:
        return statistics.median(self.seconds)


def pooled(measurements: list[Measurement]) -> Measurement:
    """Several of one system and row, with equally many rounds, as one."""
    return Measurement(
        [seconds for one in measurements for seconds in one.seconds],
        max(one.error for one in measurements),
        statistics.fmean(one.bytes_sent for one in measurements),
        max(one.extra_memory_bytes for one in measurements),
    )


def measure(system: str, row: Row, rounds: int) -> Measurement:
    """A rival's wrong mean shows in the table. One of ours, of any release, is a failure."""
    is_ours = system in AVERAGERS
    with fleet_for(system, row) as fleet:
        for _ in range(row.warmup_rounds if is_ours else min(row.warmup_rounds, 2)):  # rivals learn nothing
            fleet.round()
        sent_before = sum(host.bytes_sent for host in fleet.hosts)
        seconds, errors = [], []
        for _ in range(rounds):
            seconds.append(fleet.round())
            errors += fleet.ask("error")
        if is_ours and not all(error <= TOLERANCE for error in errors):
            raise MeasurementError(f"the mean is wrong: the errors are {errors}, above {TOLERANCE}")
        sent = sum(host.bytes_sent for host in fleet.hosts) - sent_before
        return Measurement(seconds, max(errors), sent / len(fleet.hosts) / rounds, max(fleet.ask("extra_memory_bytes")))
