"""An object that lives in a process of its own, and the handle through which it is called."""

import logging
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.chaos.processes import LONGEST_WAIT_S, Place, Process


class Worker(Process):
    def __init__(self, place: Place, name: str, build: Callable[..., object], *arguments: Any) -> None:
        self.name = name
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            super().__init__(place, _obey, theirs, name, build, arguments)

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(the object, *arguments)`, as run in its process."""
        return self.ask_ahead(function, *arguments)(LONGEST_WAIT_S)

    def ask_ahead(self, function: Callable[..., Any], *arguments: Any) -> Callable[[float], Any]:
        """Returns a function that waits for the answer, for at most so many seconds."""
        self._pipe.send((function, arguments, True))

        def answer(seconds: float) -> Any:
            if not self._pipe.poll(seconds):
                raise TimeoutError(f"{self.name} did not answer {function.__name__} in {seconds} s")
            return self._pipe.recv()

        return answer

    def tell(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._pipe.send((function, arguments, False))

    def kill(self) -> None:
        super().kill()
        self._pipe.close()


def _obey(pipe: Connection, name: str, build: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {name} %(levelname)s %(message)s")
    torch.set_num_threads(1)
    subject = build(*arguments)
    while True:
        function, arguments, wants_answer = pipe.recv()
        answer = function(subject, *arguments)
        if wants_answer:
            pipe.send(answer)
