"""The server's peak memory in each of a keeper's tasks, and the time of one of them: a newcomer's download.

One trainer feeds it. A server that does not keep takes no part in such rounds, so all that they need counts as excess.
"""

import time
from dataclasses import dataclass

from benchmarks.chaos.processes import until
from benchmarks.keeper.learner import Learner
from benchmarks.keeper.rows import Row
from benchmarks.keeper.swarm import LONGEST_WAIT_S, Swarm, swarm_for
from benchmarks.rounds.fleet import MeasurementError
from benchmarks.rounds.memory import peak_bytes, reset_peak

VISITORS_MBIT = 100
_FOLDS = 2


@dataclass(frozen=True)
class Download:
    seconds: float  # of the newcomer's `sync()`
    received_bytes: int
    unfolded_steps: int


@dataclass(frozen=True)
class Footprint:
    plain_bytes: int  # the peak without `--keep`
    peak_bytes: dict[str, int]  # by task
    download: Download


def measure(row: Row) -> Footprint:
    with swarm_for(row, trainers=1, keep=False) as swarm:
        swarm.take_steps(2)
        plain_bytes = peak_bytes(swarm.server.pid)
    with swarm_for(row, trainers=1, keep=True) as swarm:
        swarm.shape_links()
        swarm.visitor_host.shape(VISITORS_MBIT)
        peaks = {}
        for task, run in {"first snapshot": _first_snapshot, "folds": _folds, "pull": _pull}.items():
            run(swarm)
            peaks[task] = peak_bytes(swarm.server.pid)
            reset_peak(swarm.server.pid)
        download = _download(swarm)
        return Footprint(plain_bytes, peaks | {"download": peak_bytes(swarm.server.pid)}, download)


def _first_snapshot(swarm: Swarm) -> None:
    """Only a few steps are taken meanwhile, since the trainer holds them all in memory until it has been sent."""
    swarm.take_steps(3)
    swarm.wait_until_saved()


def _next_snapshot(swarm: Swarm) -> None:
    before, deadline = swarm.folder.snapshot_step, time.monotonic() + LONGEST_WAIT_S
    while swarm.folder.snapshot_step == before:
        if time.monotonic() > deadline:
            raise MeasurementError(f"the keeper wrote no snapshot in {LONGEST_WAIT_S} s")
        swarm.take_steps()


def _folds(swarm: Swarm) -> None:
    for _ in range(_FOLDS):
        _next_snapshot(swarm)


def _pull(swarm: Swarm) -> None:
    """The run goes on meanwhile, so a fold may coincide with it."""
    pull = swarm.start_pull()
    while pull.poll() is None:
        swarm.take_steps()
    if pull.returncode:
        raise MeasurementError("the pull failed")


def _download(swarm: Swarm) -> Download:
    """After the trainer has died one step short of a fold, which leaves the keeper the most to do."""
    last = swarm.row.steps_a_fold - 1
    while swarm.step - swarm.folder.snapshot_step != last:
        if swarm.step - swarm.folder.snapshot_step > last:
            swarm.wait_until_saved()
            until(lambda: swarm.step - swarm.folder.snapshot_step <= last, "a fold", LONGEST_WAIT_S)
        else:
            swarm.take_steps()
    swarm.wait_until_saved()
    swarm.kill_trainers()
    newcomer = swarm.add_trainer(host := swarm.visitor_host, "newcomer", seed=1)
    until(lambda: newcomer.ask(Learner.has_leader), "the newcomer to join")
    received_before, start = host.bytes_received, time.monotonic()
    if (step := newcomer.ask_ahead(Learner.sync)(LONGEST_WAIT_S)) != swarm.step:
        raise MeasurementError(f"the newcomer is at step {step}, and the run at step {swarm.step}")
    return Download(time.monotonic() - start, host.bytes_received - received_before, last)
