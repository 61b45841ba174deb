"""Small parts for asyncio: an owner for background tasks, and ways to wait."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

logger = logging.getLogger(__name__)


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def finish(self, grace_seconds: float) -> None:
        """Cancelling is the last resort: gRPC leaks the message of a read that is cancelled."""
        if self._running:
            await asyncio.wait(self._running, timeout=grace_seconds)
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("A background task failed", exc_info=error)


class Signal:
    """Wakes all that wait now. They check their own condition, and wait again."""

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    async def wait(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        await waiter

    def notify(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


class Silence:
    """Notices that the other end of a stream has stopped talking."""

    def __init__(self) -> None:
        self._missed = 0
        self._stopped = asyncio.Event()

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def heard(self) -> None:
        self._missed = 0

    def stop(self) -> None:
        self._stopped.set()

    async def wait(self, seconds: Callable[[], float], beats: int) -> None:
        """Returns after that long a silence, or a stop. It counts beats, so a stall of its own counts as one."""
        while self._missed <= beats and not self._stopped.is_set():
            self._missed += 1
            await wait_briefly(self._stopped, seconds() / beats)


async def wait_briefly(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def new_event_loop() -> asyncio.AbstractEventLoop:
    """uvloop where there is one. No policy is installed, so the process's other loops stay as they are."""
    try:
        import uvloop
    except ImportError:
        return asyncio.SelectorEventLoop()  # gRPC cannot use Windows' default loop
    return uvloop.new_event_loop()
