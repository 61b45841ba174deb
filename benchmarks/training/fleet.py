"""Four trainer processes, each on a fresh host. They talk to the benchmark, and meet, through a shared directory."""

import contextlib
import pickle
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.hosts import Host, network
from benchmarks.rounds.fleet import PRIVATE_SHM, MeasurementError, environment_for

TRAINERS = 4
POLL_S = 0.02
ANSWER_TIMEOUT_S = 300


@dataclass(frozen=True)
class Board:
    """Named values that every process sees, and that cost the links nothing."""

    directory: Path

    def post(self, name: str, value: object) -> None:
        draft = self.directory / f"{name}.draft"
        draft.write_bytes(pickle.dumps(value))
        draft.rename(self.directory / name)

    def has(self, name: str) -> bool:
        return (self.directory / name).exists()

    def read(self, name: str) -> Any:
        """Has no bound of its own: the benchmark gives up on a silent trainer."""
        while not self.has(name):
            time.sleep(POLL_S)
        return pickle.loads((self.directory / name).read_bytes())


@dataclass(frozen=True)
class Seat:
    """What one trainer is told."""

    system: str
    index: int
    ips: list[str]
    mbit: float | None
    secret: str
    board: Board

    @classmethod
    def of_this_process(cls) -> Self:
        directory, index = sys.argv[1:]
        seat: Self = Board(Path(directory)).read(f"seat-{index}")
        return seat

    @property
    def ip(self) -> str:
        return self.ips[self.index]

    def meet(self, occasion: str, value: object = None) -> list[Any]:
        """Waits for all trainers, and returns the value that each has brought."""
        self.board.post(f"{occasion}-{self.index}", value)
        return [self.board.read(f"{occasion}-{index}") for index in range(TRAINERS)]


@dataclass(frozen=True)
class Fleet:
    board: Board
    processes: list[subprocess.Popen[bytes]]

    def wait_for(self, name: str) -> Any:
        deadline = time.monotonic() + ANSWER_TIMEOUT_S
        while not self.board.has(name):
            self.require_alive()
            if time.monotonic() > deadline:
                raise self._failure(f"the trainers were silent for {ANSWER_TIMEOUT_S} s")
            time.sleep(POLL_S)
        return self.board.read(name)

    def require_alive(self) -> None:
        if any(process.poll() for process in self.processes):
            raise self._failure("a trainer crashed")

    def _failure(self, reason: str) -> MeasurementError:
        return MeasurementError(f"{reason}\n{(self.board.directory / 'log').read_text()}")


@contextlib.contextmanager
def launch(module: str, system: str, mbit: float | None) -> Iterator[Fleet]:
    """Runs `module` on every host until the block ends."""
    with contextlib.ExitStack() as stack:
        board = Board(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        hosts = stack.enter_context(network(TRAINERS))
        ips, secret = [host.ip for host in hosts], secrets.token_urlsafe(32)
        for index, host in enumerate(hosts):
            host.shape(mbit)
            board.post(f"seat-{index}", Seat(system, index, ips, mbit, secret, board))
        yield Fleet(board, [stack.enter_context(seat_process(h, module, board, i)) for i, h in enumerate(hosts)])


@contextlib.contextmanager
def seat_process(host: Host, module: str, board: Board, index: int) -> Iterator[subprocess.Popen[bytes]]:
    with (board.directory / "log").open("a") as log:
        process = subprocess.Popen(
            [*host.prefix, *PRIVATE_SHM, sys.executable, "-m", module, str(board.directory), str(index)],
            cwd=Path(__file__).parents[2],
            env=environment_for(None) | {"TMPDIR": str(board.directory)},
            stdout=log,
            stderr=log,
        )
    with process:
        try:
            yield process
        finally:
            process.kill()
