"""Processes that start in milliseconds, on any test host, and can be killed or frozen."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import psutil

from benchmarks.hosts import Host

T = TypeVar("T")

LONGEST_WAIT_S = 60
_CLONE_NEWNET = 0x40000000

# Importing torch takes seconds, so one process does it for all. It never uses gRPC, which cannot survive a fork.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["benchmarks.chaos.trainer", "averager.cli", "pytest"])


@dataclass(frozen=True)
class Place:
    """Where a process runs, and where its output goes."""

    log: Path
    host: Host | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    def enter(self) -> None:
        if self.host:
            _enter_network(self.host)
        for name in [name for name in os.environ if name.startswith("AVERAGER_")]:
            del os.environ[name]
        os.environ.update(self.environment)
        with self.log.open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)


class Process:
    def __init__(self, place: Place, main: Callable[..., None], *arguments: Any) -> None:
        self.place = place
        self._process = _FORKS.Process(target=_run, args=(place, main, arguments), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self._handle = psutil.Process(self.pid)

    @property
    def log(self) -> str:
        return self.place.log.read_text() if self.place.log.exists() else ""

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    @property
    def is_frozen(self) -> bool:
        return self._handle.status() == psutil.STATUS_STOPPED

    @property
    def memory_bytes(self) -> int:
        return self._handle.memory_info().rss

    @property
    def descriptors(self) -> int:
        return self._handle.num_fds()

    def signal(self, number: signal.Signals) -> None:
        self._handle.send_signal(number)

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)
        until(lambda: self.is_frozen, "the process to stop")

    def wake(self) -> None:
        self.signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def until(condition: Callable[[], T], what: str, seconds: float = LONGEST_WAIT_S) -> T:
    """Polls, since nothing announces most of what happens in another process."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.02)
    return found


def _run(place: Place, main: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    place.enter()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    main(*arguments)


def _die_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)


def _enter_network(host: Host) -> None:
    """`os.setns` needs Python 3.12."""
    with Path("/run/netns", host.prefix[-1]).open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the network of {host.ip}")
