"""Trainers on shaped hosts that average without a break, and a seeded series of faults."""

import contextlib
import itertools
import random
import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.chaos.contributions import NAMES
from benchmarks.chaos.outcomes import Outcome, violations
from benchmarks.chaos.processes import Place, until
from benchmarks.chaos.trainer import LOW_RANK, TrainerProcess
from benchmarks.hosts import Host, network

KINDS = ("kill", "freeze", "cut")
FAULT_EVERY_S = 15
FAULT_LASTS_S = 10  # Longer than the others may need, so that they cannot simply outwait it.
LINK_MBIT = 20
WITNESS = NAMES[0]  # Frozen and cut like the rest, but never killed: a leak has the whole run to show in it.

# Each key is a loop of its own, so dense and PowerSGD rounds are in flight together.
_LOOPS = {"dense": {}, LOW_RANK: {"values": 1024}}
_COMPUTE_S = 0.25
_PORT = 7700


@dataclass(frozen=True)
class Fault:
    kind: str
    victim: str
    role: str
    struck_at: float
    healed_at: float

    def overlaps(self, start: float, end: float) -> bool:
        return start <= self.healed_at and self.struck_at <= end


@dataclass(frozen=True)
class Usage:
    memory_bytes: int
    descriptors: int


@dataclass(frozen=True)
class Record:
    started_at: float
    ended_at: float
    faults: list[Fault]
    outcomes: list[Outcome]
    usage: list[Usage]  # The witness's: before each fault, and at the end.
    crashes: list[str]  # Logs that hold a traceback.

    @property
    def violations(self) -> list[str]:
        return violations(self.outcomes, self.was_cut_off)

    def was_cut_off(self, call: Outcome) -> bool:
        return any(fault.kind == "cut" for fault in self.faults_on(call.name, call.started_at, call.ended_at))

    def faults_on(self, name: str, start: float, end: float) -> list[Fault]:
        return [fault for fault in self.faults if fault.victim == name and fault.overlaps(start, end)]


class Swarm:
    def __init__(self, hosts: list[Host], logs: Path) -> None:
        self._hosts = dict(zip(NAMES, hosts, strict=True))
        self._logs = logs
        self._secret = secrets.token_hex(24)
        self.trainers: dict[str, TrainerProcess] = {}

    def start(self, name: str) -> None:
        """Everyone joins the same two addresses, and leaves all that bears on recovery at its default."""
        seeds = [f"{self._hosts[seed].ip}:{_PORT}" for seed in NAMES[:2]]
        place = Place(self._logs / f"{name}.log", self._hosts[name], {"AVERAGER_SECRET": self._secret})
        self.trainers[name] = TrainerProcess(
            place, name, join=seeds, listen=f"0.0.0.0:{_PORT}", compression="powersgd:4"
        )

    def train(self, name: str) -> None:
        for key, options in _LOOPS.items():
            self.trainers[name].begin(sys.maxsize, key=key, pause_s=_COMPUTE_S, **options)

    def meet(self) -> None:
        until(lambda: all(len(t.company) == len(NAMES) for t in self.trainers.values()), "the swarm to form")

    def usage(self) -> Usage:
        """The least of a few looks, since a round or a greeting under way holds some of both."""
        witness, looks = self.trainers[WITNESS], []
        for _ in range(10):
            looks.append((witness.memory_bytes, witness.descriptors))
            time.sleep(0.05)
        return Usage(*map(min, zip(*looks, strict=True)))

    def restart(self, name: str) -> None:
        self.start(name)
        self.train(name)

    def afflict(self, kind: str, name: str) -> tuple[float, float]:
        """Returns when the fault struck, and when it was lifted."""
        trainer, host = self.trainers[name], self._hosts[name]
        strike, heal = {
            "kill": (trainer.kill, lambda: self.restart(name)),
            "freeze": (trainer.freeze, trainer.wake),
            "cut": (host.cut, host.reconnect),
        }[kind]
        struck_at = time.monotonic()
        strike()
        _sleep_until(struck_at + FAULT_LASTS_S)
        heal()
        return struck_at, time.monotonic()

    def close(self) -> None:
        for trainer in self.trainers.values():
            trainer.kill()


def run(seconds: float, seed: int, logs: Path) -> Record:
    """The seed fixes the faults. Which peer leads, and the phase that a fault meets, are up to the swarm."""
    chance = random.Random(seed)
    with _swarm(logs) as swarm:
        started_at, faults, usage = time.monotonic(), [], []
        for number, (kind, role) in zip(range(1, int(seconds // FAULT_EVERY_S) + 1), _deck(chance), strict=False):
            _sleep_until(started_at + number * FAULT_EVERY_S - 1)
            usage.append(swarm.usage())
            _sleep_until(started_at + number * FAULT_EVERY_S)
            faults.append(_inflict(swarm, kind, role, chance, recovering={fault.victim for fault in faults[-1:]}))
        _sleep_until(started_at + (len(faults) + 1) * FAULT_EVERY_S)
        ended_at = time.monotonic()
        _await_open_calls(swarm, ended_at)
        usage.append(swarm.usage())
        trainers = swarm.trainers.values()
        outcomes = [outcome for trainer in trainers for outcome in trainer.outcomes]
        crashes = [str(trainer.place.log) for trainer in trainers if "Traceback" in trainer.log]
    return Record(started_at, ended_at, faults, outcomes, usage, crashes)


@contextlib.contextmanager
def _swarm(logs: Path) -> Iterator[Swarm]:
    with network(len(NAMES)) as hosts, contextlib.closing(Swarm(hosts, logs)) as swarm:
        for name, host in zip(NAMES, hosts, strict=True):
            host.shape(LINK_MBIT)
            swarm.start(name)
        swarm.meet()
        for name in NAMES:
            swarm.train(name)
        yield swarm


def _deck(chance: random.Random) -> Iterator[tuple[str, str]]:
    """Every kind of fault for a leader and for a follower, shuffled again and again."""
    cards = list(itertools.product(KINDS, ("leader", "follower")))
    while True:
        yield from chance.sample(cards, len(cards))


def _inflict(swarm: Swarm, kind: str, role: str, chance: random.Random, recovering: set[str]) -> Fault:
    leader = until(lambda: swarm.trainers[WITNESS].leader, "a leader")
    spared = recovering | ({leader, WITNESS} if kind == "kill" else {leader})
    follower = next(name for name in chance.sample(NAMES, len(NAMES)) if name not in spared)
    victim = leader if role == "leader" else follower
    if (kind, victim) == ("kill", WITNESS):
        kind = "freeze"
    print(f"{time.strftime('%H:%M:%S')} {kind} {victim}, a {role}", file=sys.stderr)
    return Fault(kind, victim, role, *swarm.afflict(kind, victim))


def _await_open_calls(swarm: Swarm, since: float) -> None:
    """A call that hangs at the end has to be counted too."""

    def have_ended() -> bool:
        ended = {(o.name, o.key) for t in swarm.trainers.values() for o in t.outcomes if o.ended_at > since}
        return len(ended) == len(NAMES) * len(_LOOPS)

    until(have_ended, "every trainer's last calls to end")


def _sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.monotonic(), 0))
