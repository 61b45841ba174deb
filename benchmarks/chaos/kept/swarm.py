"""Two keepers and three trainers, each on a host of its own. A trainer that starts again has other weights."""

import itertools
import secrets
import signal
from collections.abc import Callable
from pathlib import Path

from averager import cli
from benchmarks.chaos.kept.recipe import FOUNDERS_SEED
from benchmarks.chaos.kept.trainer import Sighting, read_sightings
from benchmarks.chaos.processes import Place, Process, until
from benchmarks.hosts import Host
from benchmarks.keeper.folder import Folder

KEEPERS = "vault", "attic"
TRAINERS = "ada", "bob", "cy"


class Swarm:
    def __init__(self, hosts: list[Host], logs: Path, train: Callable[..., None]) -> None:
        self._train = train
        self.hosts = dict(zip(KEEPERS + TRAINERS, hosts, strict=True))
        self.processes: dict[str, Process] = {}
        self._logs, self._secret = logs, secrets.token_hex(24)
        self._seeds = itertools.chain([FOUNDERS_SEED] * len(TRAINERS), itertools.count(FOUNDERS_SEED + 1))
        self._join = ",".join(self.hosts[name].ip for name in KEEPERS)
        self._sightings = logs / "sightings.jsonl"
        self._sightings.touch()

    @property
    def sightings(self) -> list[Sighting]:
        return read_sightings(self._sightings)

    @property
    def saved_steps(self) -> list[int]:
        return [Folder(self._logs / name).saved_step for name in KEEPERS]

    def start(self, names: tuple[str, ...]) -> None:
        """The keepers first, since nobody can know of a step that is only on the disk of a dead one."""
        for name in sorted(names, key=lambda name: name in TRAINERS):
            place = Place(self._logs / f"{name}.log", self.hosts[name], {"AVERAGER_SECRET": self._secret})
            if name in KEEPERS:
                self._start_keeper(place, name)
            else:
                options = {"join": self._join}
                self.processes[name] = Process(place, self._train, name, next(self._seeds), self._sightings, options)

    def kill(self, names: tuple[str, ...]) -> None:
        for name in names:  # first, so that none outlives the others by the time that a death takes
            self.processes[name].signal(signal.SIGSTOP)
        for name in names:
            self.processes[name].kill()

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()

    def _start_keeper(self, place: Place, name: str) -> None:
        starts = self.processes[name].log.count("Keeping run 'default',") if name in self.processes else 0
        options = "--name", name, "--listen", self.hosts[name].ip, "--join", self._join
        keeping = "--keep", "default", "--state-dir", str(self._logs / name)
        keeper = self.processes[name] = Process(place, _serve, *options, *keeping)
        until(lambda: keeper.log.count("Keeping run 'default',") > starts, f"{name} to open its store")


def _serve(*arguments: str) -> None:
    cli.app(["serve", *arguments])
