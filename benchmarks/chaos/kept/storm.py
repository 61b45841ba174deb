"""A seeded series of faults for a kept run. Each strikes at a random moment after the run is over the one before."""

import contextlib
import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.chaos.kept.record import Fault, Record
from benchmarks.chaos.kept.swarm import KEEPERS, TRAINERS, Swarm
from benchmarks.chaos.processes import LONGEST_WAIT_S
from benchmarks.chaos.storm import LINK_MBIT
from benchmarks.hosts import network

# What each does, and to how many keepers and trainers.
KINDS = {
    "kill a trainer": ("kill", 0, 1),
    "kill a keeper": ("kill", 1, 0),
    "freeze a keeper": ("freeze", 1, 0),
    "cut off a keeper": ("cut", 1, 0),
    "kill both keepers": ("kill", len(KEEPERS), 0),
    "kill every trainer": ("kill", 0, len(TRAINERS)),
    "kill every trainer and a keeper": ("kill", 1, len(TRAINERS)),
    "kill everything": ("kill", len(KEEPERS), len(TRAINERS)),
}
FAULT_LASTS_S = 8  # longer than the silence limit
_CALM_S = 1, 4
_LOOK_EVERY_S = 0.25


def run(seconds: float, seed: int, logs: Path, train: Callable[..., None]) -> Record:
    chance, faults = random.Random(seed), []
    with network(len(KEEPERS + TRAINERS)) as hosts, contextlib.closing(Swarm(hosts, logs, train)) as swarm:
        for host in hosts:
            host.shape(LINK_MBIT)
        swarm.start(KEEPERS + TRAINERS)
        if (started_at := _await_recovery(swarm)) == math.inf:
            raise TimeoutError("the run did not start")
        for kind in _deck(chance):
            time.sleep(chance.uniform(*_CALM_S))
            faults.append(_inflict(swarm, kind, chance))
            if faults[-1].recovered_at > started_at + seconds:
                break
        crashes = [str(process.place.log) for process in swarm.processes.values() if "Traceback" in process.log]
        return Record(time.monotonic() - started_at, faults, swarm.sightings, crashes)


def _deck(chance: random.Random) -> Iterator[str]:
    while True:
        yield from chance.sample(list(KINDS), len(KINDS))


def _inflict(swarm: Swarm, kind: str, chance: random.Random) -> Fault:
    action, keepers, trainers = KINDS[kind]
    victims = *chance.sample(KEEPERS, keepers), *chance.sample(TRAINERS, trainers)
    print(f"{time.strftime('%H:%M:%S')} {action} {', '.join(victims)}", file=sys.stderr)
    process, host = swarm.processes[victims[0]], swarm.hosts[victims[0]]
    strike, heal = {
        "kill": (lambda: swarm.kill(victims), lambda: swarm.start(victims)),
        "freeze": (process.freeze, process.wake),
        "cut": (host.cut, host.reconnect),
    }[action]
    struck_at = time.monotonic()
    strike()
    time.sleep(FAULT_LASTS_S)
    saved_step, healed_at = max(swarm.saved_steps) if trainers == len(TRAINERS) else None, time.monotonic()
    heal()
    return Fault(kind, struck_at, healed_at, _await_recovery(swarm), saved_step)


def _await_recovery(swarm: Swarm) -> float:
    """Returns when every trainer had taken a step, and every keeper had saved one of those."""
    since = time.monotonic()
    while time.monotonic() < since + LONGEST_WAIT_S:
        time.sleep(_LOOK_EVERY_S)
        recent = [seen for seen in swarm.sightings if seen.at > since]
        steps = [{seen.step for seen in recent if seen.name == name} for name in TRAINERS]
        if all(len(own) > 1 for own in steps) and min(swarm.saved_steps) > max(map(min, steps)):
            return time.monotonic()
    return math.inf
