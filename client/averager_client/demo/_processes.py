"""The trainers' processes: starting them, hearing from them, and leaving none behind."""

import importlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import TypeVar

import torch

from averager_client.demo._messages import Job, Report, Role, Stepped
from averager_client.demo._trainer import train

R = TypeVar("R", bound=Report)

# Forking spares each trainer seconds of imports. It is safe on Linux, since this process never makes an Averager.
if sys.platform == "linux":
    _CONTEXT = multiprocessing.get_context("fork")
else:
    _CONTEXT = multiprocessing.get_context("spawn")


class TrainerDied(Exception):
    """A trainer's process ended, and not by the demo's doing."""


class TrainerProcesses:
    """One process for each role, idle until it is assigned a job."""

    def __init__(self, roles: Iterable[Role], on_step: Callable[[Role, Stepped], None]) -> None:
        self._on_step = on_step
        self._latest: dict[tuple[Role, type], Report] = {}
        importlib.import_module("torch._dynamo")  # else each trainer's optimizer would, and it is as slow as torch
        with ExitStack() as stack:
            self._living = {role: stack.enter_context(closing(_Process(role.name))) for role in roles}
            self.close = stack.pop_all().close

    def assign(self, job: Job) -> None:
        self._living[job.role].send(job)

    def kill(self, role: Role) -> None:
        self._living.pop(role).kill()

    def wait_for(self, role: Role, kind: type[R], condition: Callable[[R], bool] = lambda _: True) -> R:
        """Listen to everyone until this trainer's latest report of a kind meets the condition."""
        while not (isinstance(report := self._latest.get((role, kind)), kind) and condition(report)):
            self._listen()
        return report

    def _listen(self) -> None:
        ready = wait([process.pipe for process in self._living.values()])
        for role, process in self._living.items():
            if process.pipe in ready:
                report = process.receive()
                self._latest[role, type(report)] = report
                if isinstance(report, Stepped):
                    self._on_step(role, report)


class _Process:
    """The parent's end of one trainer's process."""

    def __init__(self, name: str) -> None:
        self.pipe, far_end = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_work, args=(far_end,), name=name)
        # Closing our copy of the far end makes the child's death an end of file.
        with far_end, _ignoring_ctrl_c():
            self._process.start()

    def close(self) -> None:
        self.kill()  # it has nothing to save
        self.pipe.close()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def send(self, job: Job) -> None:
        with self._noticing_death():
            self.pipe.send(job)

    def receive(self) -> Report:
        with self._noticing_death():
            report: Report = self.pipe.recv()
        return report

    @contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            self._process.join()
            raise TrainerDied(f"{self._process.name} died with exit code {self._process.exitcode}") from error


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Children started in here inherit the setting, so only the parent answers Ctrl-C."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _work(pipe: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork has the parent's handler
    torch.set_num_threads(1)  # the trainers share this machine's cores
    logging.disable(logging.WARNING)  # the parent reports a lost trainer, and log lines would tear its bars
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the pipe may notice the parent's death first
        train(pipe.recv(), pipe.send)


def _exit_with_parent() -> None:
    """A parent that is killed outright cannot end its children."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
