"""One start of a program. Its event loop follows the simulated clock, and its threads are greenlets.

Only one thing runs at a time, and a thread gives way only where it blocks.
"""

import asyncio
import itertools
import math
import warnings
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

from greenlet import GreenletExit, getcurrent, greenlet

_WAKING_SECONDS = (0, 0, 0, 0.001)  # so that the loop sometimes gets ahead of a thread that it has woken


class Process(asyncio.AbstractEventLoop):
    def __init__(self, world, machine):
        self.world, self.machine, self._clock = world, machine, world.clock
        self.is_alive = True
        self._ready = deque()
        self._tasks, self._threads = [], []  # kept, or collecting them would run their clean-up at any moment
        self._task_numbers = itertools.count()

    def start_thread(self, function, *arguments):
        self._threads.append(thread := Thread(self, function, arguments))
        return thread

    def submit(self, coroutine):
        task, future = self.create_task(coroutine), BlockingFuture()
        task.add_done_callback(future.copy_outcome)
        future.add_done_callback(lambda _: task.cancel())
        return future

    def dispose(self):
        """Unwinds whatever still waits, once the story is over."""
        self.is_alive = False
        asyncio._set_running_loop(self)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of coroutines that never started
            for thread in self._threads:
                thread.unwind()
            for task in self._tasks:
                while (coroutine := task.get_coro()).cr_frame:
                    with suppress(Exception, BaseExceptionGroup, GreenletExit):
                        coroutine.throw(GreenletExit())  # `close` would leave async generators unfinished
        asyncio._set_running_loop(None)

    # As an event loop.

    def time(self):
        return self._clock.now

    def call_soon(self, callback, *arguments, context=None):
        if not self._ready:
            self._clock.at(self._clock.now, self.machine.run, self._run_ready)
        self._ready.append(handle := _Handle(callback, arguments))
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, moment, callback, *arguments, context=None):
        handle = _Handle(callback, arguments)
        self._clock.at(max(moment, self._clock.now), self._on_timer, handle)
        return handle

    def call_later(self, seconds, callback, *arguments, context=None):
        return self.call_at(self._clock.now + seconds, callback, *arguments)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        task = _Task.__new__(_Task)
        task.number = next(self._task_numbers)
        task.__init__(coroutine, loop=self, **options)
        self._tasks.append(task)
        return task

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()

        def work():
            try:
                result = function(*arguments)
            except Exception as error:
                return future.done() or future.set_exception(error)
            return future.done() or future.set_result(result)

        self.start_thread(work)
        return future

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        if self.is_alive:
            self.world.invariants.fail(f"the loop of {self.machine.name} caught {context}")

    def _on_timer(self, handle):
        if handle.callback and self.is_alive:
            self.machine.run(self.call_soon, handle.run, is_timer=True)

    def _run_ready(self):
        asyncio._set_running_loop(self)
        ready = self._ready
        while ready and self.is_alive:
            ready[0].run()  # it stays in the queue meanwhile, so that `call_soon` asks for no further turn
            ready.popleft()


class Thread:
    def __init__(self, process, function, arguments):
        self.is_stalled = False
        self._process = process
        self._greenlet = self._interruption = None
        self._wait = object()  # the one that may wake it
        self._is_due = False
        process.call_soon(self._start, function, arguments)

    @staticmethod
    def current():
        """None on the event loop."""
        return getattr(getcurrent(), "thread", None)

    def sleep(self, seconds):
        self.wait(Future(), seconds)

    def wait(self, future, seconds=math.inf):
        """Returns once the future is done, or the time is up."""
        process = self._process
        if not process.is_alive:
            raise GreenletExit
        if future.done():
            return
        wait = self._wait = object()
        delay = process.world.random.choice(_WAKING_SECONDS)
        future.add_done_callback(lambda _: process.call_later(delay, self._wake, wait))
        timer = process.call_later(max(seconds, 1e-6), self._wake, wait) if seconds < math.inf else None
        self._greenlet.parent.switch()
        if timer:
            timer.cancel()
        if interruption := self._interruption:
            self._interruption = None
            raise interruption

    def interrupt(self, error):
        """Raises an error where it blocks, as Ctrl-C does."""
        self._interruption = error
        self._process.call_soon(self._wake, self._wait)

    def resume(self):
        """Ends a stall."""
        self.is_stalled = False
        if self._is_due:
            self._process.call_soon(self._wake, self._wait)

    def unwind(self):
        if self._greenlet:
            with suppress(Exception):
                self._greenlet.throw()

    def _start(self, function, arguments):
        self._greenlet = greenlet(function)
        self._greenlet.thread = self
        self._greenlet.switch(*arguments)

    def _wake(self, wait):
        if wait is self._wait and self._greenlet:
            self._is_due = self.is_stalled
            if not self.is_stalled:
                self._wait = None
                self._greenlet.switch()


class BlockingFuture(Future):
    def result(self):
        Thread.current().wait(self)
        return super().result()

    def copy_outcome(self, task):
        if self.cancelled() or task.cancelled():
            self.cancel()
        elif error := task.exception():
            self.set_exception(error)
        else:
            self.set_result(task.result())


class Condition:
    """`threading.Condition`. It needs no lock, since no thread blocks while it holds one."""

    def __init__(self):
        self._waiting = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def acquire(self, timeout=None):
        return True

    def release(self):
        pass

    def notify_all(self):
        while self._waiting:
            self._waiting.pop().set_result(None)

    def wait_for(self, predicate, timeout=math.inf):
        process = current_process()
        end = process.time() + timeout
        while not predicate() and process.time() < end:
            self._waiting.append(notified := Future())
            Thread.current().wait(notified, end - process.time())
        return predicate()


class Lock:
    """`threading.Lock`, for threads that wait for the disk while they hold it."""

    def __init__(self):
        self._is_held, self._released = False, Condition()

    def __enter__(self):
        self._released.wait_for(lambda: not self._is_held)
        self._is_held = True

    def __exit__(self, *_):
        self._is_held = False
        self._released.notify_all()


def current_process():
    return asyncio.get_running_loop()


class _Handle:
    __slots__ = "arguments", "callback"

    def __init__(self, callback, arguments):
        self.callback, self.arguments = callback, arguments

    def run(self):
        if self.callback:
            self.callback(*self.arguments)

    def cancel(self):
        self.callback = None


class _Task(asyncio.Task):
    def __hash__(self):
        """A set of tasks then has the same order in every run."""
        return self.number
