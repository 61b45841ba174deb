"""Times one system in one row: fresh hosts, a trainer on each, and rounds in lockstep."""

import contextlib
import multiprocessing
import os
import secrets
import statistics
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
from benchmarks.rounds.rows import PEERS, Row
from benchmarks.rounds.systems import Seat

# Neither timed nor checked: PowerSGD's first round starts from a random Q, and its second repays the error.
WARMUP_ROUNDS = 2
TOLERANCE = 0.005  # Of the largest value. Summing in fp16, as gloo does, costs about 0.001.
ANSWER_TIMEOUT_S = 180
EXIT_TIMEOUT_S = 20

# hivemind keeps its tensors in files under /dev/shm, which would outlive a trainer that is killed.
PRIVATE_SHM = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]


class MeasurementError(Exception):
    """A system crashed, hung or got the mean wrong."""


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]  # For each round, from "go" until the last peer held the mean.
    error: float  # The worst of any value, peer and round, as a fraction of the largest value.
    bytes_sent: float  # By an average host in an average round, headers included.
    extra_memory_bytes: int  # The worst peer's peak, warm-up included, above what it held on connecting.

    @property
    def median_s(self) -> float:
        return statistics.median(self.seconds)


def measure(system: str, row: Row, rounds: int) -> Measurement:
    with _hosts(row) as hosts, _trainers(system, row, hosts) as pipes:
        for _ in range(WARMUP_ROUNDS):
            _round(pipes)
        sent_before = sum(host.bytes_sent for host in hosts)
        seconds, errors = [], []
        for _ in range(rounds):
            seconds.append(_round(pipes))
            errors.append(_check(pipes))
        sent = sum(host.bytes_sent for host in hosts) - sent_before
        memory = max(_ask(pipes, "extra_memory_bytes"))
    return Measurement(seconds, max(errors), sent / len(hosts) / rounds, memory)


def _round(pipes: list[Connection]) -> float:
    """The peers share the CPUs, so none fills or checks its tensors while another is being timed."""
    _ask(pipes, "fill")
    start = time.monotonic()
    ends: list[float] = _ask(pipes, "average")
    return max(ends) - start


def _check(pipes: list[Connection]) -> float:
    errors: list[float] = _ask(pipes, "error")
    if not all(error <= TOLERANCE for error in errors):
        raise MeasurementError(f"the mean is wrong: the peers' errors are {errors}, above {TOLERANCE}")
    return max(errors)


def _ask(pipes: list[Connection], command: str) -> list[Any]:
    for pipe in pipes:
        pipe.send(command)
    return _answers(pipes)


def _answers(pipes: list[Connection]) -> list[Any]:
    """In order of arrival, so that a crash shows at once, not after the others have tired of waiting."""
    answers, silent = [], list(pipes)
    while silent:
        ready = wait(silent, ANSWER_TIMEOUT_S)
        if not ready:
            raise MeasurementError(f"{len(silent)} trainers were silent for {ANSWER_TIMEOUT_S} s")
        answers += [pipe.recv() for pipe in silent if pipe in ready]
        silent = [pipe for pipe in silent if pipe not in ready]
    return answers


@contextlib.contextmanager
def _hosts(row: Row) -> Iterator[list[Host]]:
    with network(PEERS) as hosts:
        if row.mbit:
            for host in hosts:
                host.shape(row.mbit)
        yield hosts


@contextlib.contextmanager
def _trainers(system: str, row: Row, hosts: list[Host]) -> Iterator[list[Connection]]:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pipes = [stack.enter_context(_trainer(host, scratch)) for host in hosts]
        ips, secret = [host.ip for host in hosts], secrets.token_urlsafe(32)
        try:
            for index, pipe in enumerate(pipes):
                pipe.send(Seat(system, row, index, ips, secret, scratch))
            _answers(pipes)
            yield pipes
            _ask(pipes, "stop")
        except (EOFError, ConnectionError, MeasurementError) as error:
            reason = error if isinstance(error, MeasurementError) else "a trainer crashed"
            raise MeasurementError(f"{reason}\n{(scratch / 'log').read_text()}") from error


@contextlib.contextmanager
def _trainer(host: Host, scratch: Path) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-m", "benchmarks.rounds.trainer", str(theirs.fileno())]
    with theirs, (scratch / "log").open("a") as log:
        process = subprocess.Popen(
            [*host.prefix, *PRIVATE_SHM, *command],
            cwd=Path(__file__).parents[2],
            env=_environment() | {"TMPDIR": str(scratch)},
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


def _environment() -> dict[str, str]:
    """One torch thread, in servers and helper processes too, and none of the user's own Averager settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AVERAGER_")}
    return inherited | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
