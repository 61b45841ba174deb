"""Fresh hosts for one row, with a trainer on each that does what it is asked."""

import contextlib
import multiprocessing
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from benchmarks.hosts import Host, network
from benchmarks.releases import RELEASES, ROOT, install
from benchmarks.rounds.rows import Row
from benchmarks.rounds.systems import PORT, Seat

ANSWER_TIMEOUT_S = 180
EXIT_TIMEOUT_S = 20

# hivemind keeps its tensors in files under /dev/shm, which would outlive a trainer that is killed.
PRIVATE_SHM = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]


class MeasurementError(Exception):
    """A system crashed, hung or got the mean wrong."""


@dataclass(frozen=True)
class Fleet:
    hosts: list[Host]
    pipes: list[Connection]

    def round(self) -> float:
        """The peers share the CPUs, so none fills or checks its tensors while another is being timed."""
        self.ask("fill")
        start = time.monotonic()
        return max(self.ask("average")) - start

    def ask(self, command: str) -> list[Any]:
        for pipe in self.pipes:
            pipe.send(command)
        return self.answers()

    def answers(self) -> list[Any]:
        """In order of arrival, so that a crash shows at once, not after the others have tired of waiting."""
        answers, silent = [], list(self.pipes)
        while silent:
            ready = wait(silent, ANSWER_TIMEOUT_S)
            if not ready:
                raise MeasurementError(f"{len(silent)} trainers were silent for {ANSWER_TIMEOUT_S} s")
            answers += [pipe.recv() for pipe in silent if pipe in ready]
            silent = [pipe for pipe in silent if pipe not in ready]
        return answers


@contextlib.contextmanager
def fleet_for(system: str, row: Row) -> Iterator[Fleet]:
    links, secret = [*row.links, *([row.helper_mbit] if row.helper_mbit else [])], secrets.token_urlsafe(32)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        installed = install(system, scratch / system) if system in RELEASES else None
        environment = environment_for(installed)
        hosts = stack.enter_context(network(len(links), round_trip_ms=row.round_trip_ms))
        for host, mbit in zip(hosts, links, strict=True):
            if mbit:
                host.shape(mbit)
        if row.helper_mbit:
            stack.enter_context(helper(hosts[-1], hosts[0], secret, environment))
        hosts = hosts[: len(row.links)]
        fleet = Fleet(hosts, [stack.enter_context(_trainer(host, scratch, environment)) for host in hosts])
        try:
            for index, pipe in enumerate(fleet.pipes):
                pipe.send(Seat(system, row, index, [host.ip for host in hosts], secret, scratch, installed))
            fleet.answers()
            yield fleet
            fleet.ask("stop")
        except (EOFError, ConnectionError, MeasurementError) as error:
            reason = error if isinstance(error, MeasurementError) else "a trainer crashed"
            raise MeasurementError(f"{reason}\n{(scratch / 'log').read_text()}") from error


@contextlib.contextmanager
def helper(host: Host, first: Host, secret: str, environment: dict[str, str]) -> Iterator[None]:
    options = ["--listen", f"{host.ip}:{PORT}", "--join", f"{first.ip}:{PORT}"]
    with subprocess.Popen(
        [*host.prefix, sys.executable, "-m", "averager", "serve", *options],
        env=environment | {"AVERAGER_SECRET": secret},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as server:
        try:
            if not (server.stdout and server.stdout.readline()):
                raise MeasurementError("the helper did not start")
            yield
        finally:
            server.kill()


@contextlib.contextmanager
def _trainer(host: Host, scratch: Path, environment: dict[str, str]) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-m", "benchmarks.rounds.trainer", str(theirs.fileno())]
    with theirs, (scratch / "log").open("a") as log:
        process = subprocess.Popen(
            [*host.prefix, *PRIVATE_SHM, *command],
            cwd=ROOT,
            env=environment | {"TMPDIR": str(scratch)},
            pass_fds=[theirs.fileno()],
            stdout=log,
            stderr=log,
        )
    with ours, process:
        try:
            yield ours
            with contextlib.suppress(subprocess.TimeoutExpired):  # A slow exit spoils no figure.
                process.wait(EXIT_TIMEOUT_S)
        finally:
            process.kill()


def environment_for(installed: Path | None) -> dict[str, str]:
    """One torch thread, in servers and helper processes too, and none of the user's own Averager settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AVERAGER_")}
    if installed:  # Without a safe path, `python -m` would put today's code in the working directory first.
        path = [str(installed), str(ROOT), *filter(None, [inherited.get("PYTHONPATH")])]
        inherited |= {"PYTHONPATH": os.pathsep.join(path), "PYTHONSAFEPATH": "1"}
    return inherited | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
