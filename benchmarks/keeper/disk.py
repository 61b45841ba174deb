"""The largest size of a keeper's folder in a run, and in one that is ten times as long."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from averager.store.budget import KEEPERS_PERIODS, journal_limit_bytes
from benchmarks.keeper.folder import Folder
from benchmarks.keeper.rows import Row
from benchmarks.keeper.swarm import Swarm, swarm_for

STEPS = 10, 100
_SNAPSHOTS = 2 + sum(count for _, count in KEEPERS_PERIODS) + 1  # the newest two, earlier ones, and one being written
_LOOK_EVERY_S = 0.01


@dataclass(frozen=True)
class DiskUse:
    peak_bytes: list[int]  # up to each of `STEPS`
    budget_bytes: int


def measure(row: Row) -> DiskUse:
    """One trainer steps as fast as it can, on a link that is not shaped."""
    with swarm_for(replace(row, compute_s=0), trainers=1, keep=True) as swarm:
        peaks: list[int] = []
        for step in STEPS:
            peaks.append(max([*peaks, _peak_on_the_way_to(step, swarm)]))
        contents = swarm.folder.contents()
        return DiskUse(peaks, _SNAPSHOTS * contents.chain[0].size_bytes + journal_limit_bytes(contents))


def _peak_on_the_way_to(step: int, swarm: Swarm) -> int:
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(_watch, swarm.folder, done := threading.Event())
        try:
            swarm.take_steps(step - swarm.step)
            swarm.wait_until_saved()
        finally:
            done.set()
        return peak.result()


def _watch(folder: Folder, done: threading.Event) -> int:
    peak = 0
    while not done.wait(_LOOK_EVERY_S):
        peak = max(peak, folder.size_bytes)
    return peak
