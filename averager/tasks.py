"""Small parts for asyncio: the loop, an owner for background tasks, and ways to wait."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

Spawn = Callable[[Coroutine[Any, Any, None]], object]
OnFailure = Callable[[BaseException], None]


class Tasks:
    """Owns background tasks. An error that escapes one goes to `on_failure`, which must end what waits for it."""

    def __init__(self, on_failure: OnFailure) -> None:
        self._on_failure = on_failure
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, None], on_failure: OnFailure | None = None) -> asyncio.Task[None]:
        def on_done(task: asyncio.Task[None]) -> None:
            self._running.discard(task)
            if not task.cancelled() and (error := task.exception()):
                (on_failure or self._on_failure)(error)

        self._running.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(on_done)
        return task

    async def finish(self, grace_seconds: float) -> None:
        """Cancelling is the last resort: gRPC leaks the message of a read that is cancelled."""
        if self._running:
            await asyncio.wait(self._running, timeout=grace_seconds)
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)


class Signal(asyncio.Event):
    """Wakes every task that waits now, so that each can check its own condition."""

    async def until(self, condition: Callable[[], object], timeout_seconds: float | None = None) -> None:
        """Returns once the condition holds, or the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while not condition():
                    await self.wait()

    def notify(self) -> None:
        self.set()
        self.clear()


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
        """Returns after that long a silence, or a stop. It counts beats, so its own stall counts as one beat."""
        while self._missed <= beats and not self._stopped.is_set():
            self._missed += 1
            await wait_briefly(self._stopped, seconds() / beats)


async def wait_briefly(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def wait_on(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    """For a worker thread that needs something from the loop that started it."""
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


def new_event_loop() -> asyncio.AbstractEventLoop:
    """uvloop where there is one. No policy is installed, so the process's other loops stay as they are."""
    try:
        import uvloop
    except ImportError:
        return asyncio.SelectorEventLoop()  # gRPC cannot use Windows' default loop
    return uvloop.new_event_loop()
