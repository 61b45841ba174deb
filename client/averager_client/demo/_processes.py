"""The trainers' processes: starting them, hearing from them, and leaving none behind."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait

import torch

from averager_client.demo._text import Text
from averager_client.demo._trainer import CODECS, Finished, Job, Listening, Report, Stepped, train


class TrainerDied(Exception):
    """A trainer's process ended before its work did."""


def run_trainers(text: Text, steps: int, on_step: Callable[[Stepped], None]) -> list[Finished]:
    """Train to the end. Whether this returns or raises, every process is gone by then."""
    with ExitStack() as stack:
        first, *others = trainers = [stack.enter_context(_Trainer(codec)) for codec in CODECS]
        first.assign(Job(first.codec, text, steps))
        listening = first.receive()
        assert isinstance(listening, Listening)
        for trainer in others:
            trainer.assign(Job(trainer.codec, text, steps, join=(listening.address,)))
        return _follow(trainers, on_step)


def _follow(trainers: list["_Trainer"], on_step: Callable[[Stepped], None]) -> list[Finished]:
    finished: dict[_Trainer, Finished] = {}
    while working := [trainer for trainer in trainers if trainer not in finished]:
        ready = wait([trainer.pipe for trainer in working])
        for trainer in (trainer for trainer in working if trainer.pipe in ready):
            match trainer.receive():
                case Stepped() as report:
                    on_step(report)
                case Finished() as report:
                    finished[trainer] = report
    return [finished[trainer] for trainer in trainers]


class _Trainer:
    """The parent's end of one trainer process."""

    def __init__(self, codec: str) -> None:
        self.codec = codec
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self._process = context.Process(target=_work, args=(far_end,), name=f"{codec} trainer")
        # Closing our copy of the far end makes the child's death an end of file.
        with far_end, _ignoring_ctrl_c():
            self._process.start()

    def __enter__(self) -> "_Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()  # it has nothing to save
        self._process.join()
        self.pipe.close()

    def assign(self, job: Job) -> None:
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
            raise TrainerDied(f"the {self.codec} trainer died with exit code {self._process.exitcode}") from error


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Children started in here inherit the setting, so only the parent answers Ctrl-C."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _work(pipe: Connection) -> None:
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
