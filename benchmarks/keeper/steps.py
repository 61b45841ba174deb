"""The time of a step, with the same server started with and without `--keep`."""

import time
from dataclasses import dataclass
from statistics import fmean

from benchmarks.keeper.rows import Row
from benchmarks.keeper.swarm import swarm_for

_TRAINERS = 2
_TURNS = False, True, True, False  # whether it keeps. In this order a machine whose speed drifts favours neither.


@dataclass(frozen=True)
class Turn:
    step_s: float  # the mean, since a median would hide the steps during a fold
    sent_bytes: float  # by a trainer's host in a step
    folds: int


@dataclass(frozen=True)
class StepTimes:
    plain: list[Turn]
    kept: list[Turn]

    @property
    def ratio(self) -> float:
        return fmean(turn.step_s for turn in self.kept) / fmean(turn.step_s for turn in self.plain)


def measure(row: Row) -> StepTimes:
    times = StepTimes([], [])
    for keep in _TURNS:
        (times.kept if keep else times.plain).append(_take_turn(row, keep=keep))
    return times


def _take_turn(row: Row, *, keep: bool) -> Turn:
    with swarm_for(row, trainers=_TRAINERS, keep=keep) as swarm:
        swarm.shape_links()
        swarm.take_steps()
        if keep:  # the first snapshot is sent once in a run's life, and is not timed
            for host in swarm.server_host, *swarm.trainer_hosts:
                host.shape(None)
            swarm.wait_until_saved()
            swarm.shape_links()
        swarm.take_steps(row.warmup_steps - 1)
        count, snapshots = row.timed_steps, {swarm.folder.snapshot_step}
        sent_before, start = [host.bytes_sent for host in swarm.trainer_hosts], time.monotonic()
        for _ in range(count):
            swarm.take_steps()
            snapshots.add(swarm.folder.snapshot_step)
        seconds = time.monotonic() - start
        sent = fmean(host.bytes_sent for host in swarm.trainer_hosts) - fmean(sent_before)
        if keep:
            swarm.wait_until_saved()
        return Turn(seconds / count, sent / count, len(snapshots) - 1)
