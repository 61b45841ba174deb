"""The one thread in a process that does all networking, and waiting on it from other threads."""

import asyncio
import concurrent.futures
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from averager.errors import PeerError
from averager.tasks import new_event_loop

T = TypeVar("T")

_lock = threading.Lock()
_started: tuple[asyncio.AbstractEventLoop, int] | None = None  # the loop, and the process that it runs in


def submit(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    global _started
    if is_forked():
        coroutine.close()
        raise PeerError(
            "Averager cannot be used in a process that was forked after its parent had used it: gRPC does not "
            "survive a fork. Start the process with multiprocessing's 'spawn' method."
        )
    with _lock:
        if _started is None:
            loop = new_event_loop()
            threading.Thread(target=loop.run_forever, name="averager", daemon=True).start()
            _started = loop, os.getpid()  # last, so that Ctrl-C cannot leave a loop here that never runs
    return asyncio.run_coroutine_threadsafe(coroutine, _started[0])


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """For work that bounds its own time."""
    return submit(coroutine).result()


def soon(callback: Callable[[], object]) -> None:
    if _started is not None:
        _started[0].call_soon_threadsafe(callback)


def is_forked() -> bool:
    return _started is not None and _started[1] != os.getpid()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C, so that it cannot leave tensors half written."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda _, frame: held.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held[0])
