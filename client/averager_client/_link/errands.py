"""Calls that the background thread needs the training thread to make, because only that may touch the device."""

import concurrent.futures
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from averager_client._link.background import uninterrupted

T = TypeVar("T")


class Errands:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], concurrent.futures.Future[Any]]] = queue.SimpleQueue()

    def submit(self, call: Callable[[], T]) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._queue.put((call, future))
        return future

    def run_pending(self) -> None:
        """Makes the pending calls. From now on, this thread also makes them whenever it waits for the swarm."""
        _this_thread.attended.add(self)
        while not self._queue.empty():
            call, future = self._queue.get()
            if future.set_running_or_notify_cancel():
                with uninterrupted():
                    try:
                        future.set_result(call())
                    except Exception as error:  # it belongs to whoever asked
                        future.set_exception(error)


def run_errands() -> None:
    """Of all that this thread attends to."""
    for errands in list(_this_thread.attended):
        errands.run_pending()
    for call in _this_thread.regular:
        call()


@contextmanager
def whenever_waiting(call: Callable[[], object]) -> Iterator[None]:
    """Inside, this thread makes the call about once a second while it waits for the swarm."""
    _this_thread.regular.append(call)
    try:
        yield
    finally:
        _this_thread.regular.pop()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.attended: weakref.WeakSet[Errands] = weakref.WeakSet()
        self.regular: list[Callable[[], object]] = []


_this_thread = _ThisThread()
