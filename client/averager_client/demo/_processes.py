"""The processes of the trainers and the keeper: starting them, hearing from them, and leaving none behind."""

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

from averager_client.demo._keeper import keep
from averager_client.demo._messages import Job, KeeperJob, Report, Stepped, TrainerJob
from averager_client.demo._trainer import train

R = TypeVar("R", bound=Report)

# Forking spares each process seconds of imports. It is safe on Linux, since this process never makes an Averager.
if sys.platform == "linux":
    _CONTEXT = multiprocessing.get_context("fork")
else:
    _CONTEXT = multiprocessing.get_context("spawn")


class ProcessDied(Exception):
    """A process ended, and not by the demo's doing."""


class Processes:
    """One process for each name, idle until it is assigned a job."""

    def __init__(self, names: Iterable[str], on_step: Callable[[str, Stepped], None]) -> None:
        self._on_step = on_step
        self._latest: dict[tuple[str, type], Report] = {}
        importlib.import_module("torch._dynamo")  # else each trainer's optimizer would, and it is as slow as torch
        with ExitStack() as stack:
            self._living = {name: stack.enter_context(closing(_Process(name))) for name in names}
            self.close = stack.pop_all().close

    def assign(self, name: str, job: Job) -> None:
        self._living[name].send(job)

    def kill(self, name: str) -> None:
        self._living.pop(name).kill()

    def wait_for(self, name: str, kind: type[R], condition: Callable[[R], bool] = lambda _: True) -> R:
        """Listen to everyone until this process's latest report of a kind meets the condition."""
        while not (isinstance(report := self._latest.get((name, kind)), kind) and condition(report)):
            self._listen()
        return report

    def _listen(self) -> None:
        ready = wait([process.pipe for process in self._living.values()])
        for name, process in self._living.items():
            if process.pipe in ready:
                report = process.receive()
                self._latest[name, type(report)] = report
                if isinstance(report, Stepped):
                    self._on_step(name, report)


class _Process:
    """The parent's end of one process."""

    def __init__(self, name: str) -> None:
        self.pipe, far_end = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_work, args=(far_end,), name=name)
        # Closing our copy of the far end makes the child's death an end of file.
        with far_end, _ignoring_ctrl_c():
            self._process.start()

    def close(self) -> None:
        self.kill()  # nothing that it holds outlasts the demo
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
            raise ProcessDied(f"{self._process.name} died with exit code {self._process.exitcode}") from error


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
        match pipe.recv():
            case TrainerJob() as job:
                train(job, pipe.send)
            case KeeperJob() as job:
                keep(job, pipe.send)


def _exit_with_parent() -> None:
    """A parent that is killed outright cannot end its children."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
