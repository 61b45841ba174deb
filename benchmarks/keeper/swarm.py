"""An `averager serve` and its trainers, each on a fresh host with a link that is not shaped yet.

The server has one core to itself and the trainers share the others, so that its folds take no CPU time from them.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.chaos.processes import Place, until
from benchmarks.chaos.workers import Worker
from benchmarks.hosts import Host, network
from benchmarks.keeper.folder import Folder
from benchmarks.keeper.learner import Learner
from benchmarks.keeper.rows import Row
from benchmarks.releases import ROOT
from benchmarks.rounds.fleet import MeasurementError

LONGEST_WAIT_S = 600
_SERVERS_CORE, *_OTHER_CORES = sorted(os.sched_getaffinity(0))


class Swarm:
    def __init__(self, row: Row, hosts: list[Host], scratch: Path, stack: contextlib.ExitStack) -> None:
        self.server_host, self.visitor_host, *self.trainer_hosts = hosts
        self.row, self.folder, self.step = row, Folder(scratch / "state"), 0
        self._scratch, self._stack, self._secret = scratch, stack, secrets.token_hex(24)
        self._trainers: list[Worker] = []

    def start(self, *, keep: bool) -> None:
        options = "--listen", self.server_host.ip, "--bandwidth", str(self.row.server_mbit), "--name", "server"
        keeping = "--keep", "default", "--state-dir", str(self.folder.path)
        self.server = self._command(self.server_host, "serve", *options, *(keeping if keep else ()))
        os.sched_setaffinity(self.server.pid, [_SERVERS_CORE])
        until(lambda: "Listening on" in (self._scratch / "log").read_text(), "the server to listen")
        self._trainers = [self.add_trainer(host, f"trainer-{n}", seed=0) for n, host in enumerate(self.trainer_hosts)]
        self._ask_trainers(Learner.sync)

    def add_trainer(self, host: Host, name: str, seed: int) -> Worker:
        options = {"name": name, "join": self.server_host.ip, "secret": self._secret}
        options |= {"min_trainers": len(self.trainer_hosts), "bandwidth": self.row.trainers_mbit}
        options["outbound_only"] = self.row.is_behind_nat
        trainer = Worker(Place(self._scratch / "log", host), name, Learner, self.row, seed, options)
        self._stack.callback(trainer.kill)
        os.sched_setaffinity(trainer.pid, _OTHER_CORES or [_SERVERS_CORE])
        return trainer

    def kill_trainers(self) -> None:
        for trainer in self._trainers:
            trainer.kill()

    def start_pull(self) -> subprocess.Popen[bytes]:
        output = str(self._scratch / "model.safetensors")
        return self._command(self.visitor_host, "pull", self.server_host.ip, "--output", output)

    def shape_links(self) -> None:
        self.server_host.shape(self.row.server_mbit)
        for host in self.trainer_hosts:
            host.shape(self.row.trainers_mbit)

    def take_steps(self, count: int = 1) -> None:
        for _ in range(count):
            self.step = max(self._ask_trainers(Learner.step, self.row.compute_s))

    def wait_until_saved(self) -> None:
        until(lambda: self.folder.saved_step == self.step, f"the keeper to save step {self.step}", LONGEST_WAIT_S)

    def _ask_trainers(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        answers = [trainer.ask_ahead(function, *arguments) for trainer in self._trainers]
        return [answer(LONGEST_WAIT_S) for answer in answers]

    def _command(self, host: Host, *arguments: str) -> subprocess.Popen[bytes]:
        """A process of its own from the start, since a fork would share the memory that is to be measured."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AVERAGER_")}
        command = [*host.prefix, sys.executable, "-m", "averager", *arguments]
        with (self._scratch / "log").open("a") as log:
            environment = inherited | {"AVERAGER_SECRET": self._secret}
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@contextlib.contextmanager
def swarm_for(row: Row, *, trainers: int, keep: bool) -> Iterator[Swarm]:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="averager-keeper-")))
        swarm = Swarm(row, stack.enter_context(network(trainers + 2)), scratch, stack)
        try:
            swarm.start(keep=keep)
            yield swarm
        except (EOFError, ConnectionError, TimeoutError, MeasurementError) as error:
            raise MeasurementError(f"{str(error) or 'a trainer crashed'}\n{(scratch / 'log').read_text()}") from error
