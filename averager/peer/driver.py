"""Runs a node on asyncio: its clock, its greetings and its control streams."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from averager.errors import OverLimit, ProtocolError
from averager.swarm import effects
from averager.swarm.effects import Effect, Link
from averager.swarm.node import Node
from averager.tasks import Signal, Tasks
from averager.transport.dialer import Dialer
from averager.transport.streams import REFUSALS, Call, M, Stream, StreamClosed
from averager.wire import pb

logger = logging.getLogger("averager")

_FLUSH_SECONDS = 1.0  # for a stream's last messages, after hanging up
_MOST_QUEUED = 16_384


class _Outbox:
    def __init__(self) -> None:
        self.queue: asyncio.Queue[pb.Notice | pb.Order | None] = asyncio.Queue()
        self.closed = asyncio.Event()
        self.complaint: ProtocolError | None = None

    def put(self, message: pb.Notice | pb.Order) -> None:
        if self.queue.qsize() < _MOST_QUEUED:
            self.queue.put_nowait(message)
        else:
            self.complaint = OverLimit(f"{_MOST_QUEUED:,} messages have not been read")
            self.closed.set()

    def close(self) -> None:
        self.queue.put_nowait(None)
        self.closed.set()

    async def drain_into(self, stream: Stream) -> None:
        with suppress(StreamClosed):
            while (message := await self.queue.get()) is not None:
                await stream.send(message)
            if isinstance(stream, Call):
                await stream.finish_sending()


class Driver:
    def __init__(self, node: Node, dialer: Dialer, tasks: Tasks) -> None:
        self.node = node
        self.stepped = Signal()
        self.handlers: dict[type[Effect], Callable[[Any], None]] = {}  # for the effects that are not its own
        self._dialer = dialer
        self._tasks = tasks
        self._outboxes: dict[Link, _Outbox] = {}
        self._accepted_links = itertools.count(1)
        self._greetings = Tasks()
        self._links = Tasks()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0
        self._is_step_due = False

    @contextmanager
    def acting(self) -> Iterator[Node]:
        """Inputs to the node go inside this. Handlers of effects must not use it."""
        self._step_if_due()  # else this input could overtake what earlier ones have set off
        self.node.advance(time.monotonic())
        try:
            yield self.node
        finally:
            self._step()

    @contextmanager
    def hearing(self) -> Iterator[Node]:
        """The same for what every peer may send at once. A leader's step takes time for each, so they share one."""
        self.node.advance(time.monotonic())
        yield self.node
        if not self._is_step_due:
            self._is_step_due = True
            asyncio.get_running_loop().call_soon(self._step_if_due)

    async def until(self, condition: Callable[[], bool], timeout_seconds: float | None = None) -> None:
        """Waits until a condition on the node holds, or the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while not condition():
                    await self.stepped.wait()

    async def serve_follower(self, stream: Stream, hello: pb.Notice) -> None:
        link, outbox = next(self._accepted_links), _Outbox()
        with self.hearing() as node:
            node.on_notice(link, hello)
            self._outboxes[link] = outbox
        await self._run_link(link, outbox, stream, pb.Notice, Node.on_notice)

    async def stop(self) -> None:
        with self.acting() as node:
            node.leave()
        for outbox in self._outboxes.values():
            outbox.close()
        await self._greetings.finish(0)
        await self._links.finish(2 * _FLUSH_SECONDS)

    def tick(self) -> None:
        self._timer = None
        with self.acting():
            pass

    def _step(self) -> None:
        self._is_step_due = False
        for effect in self.node.step():
            self._perform(effect)
        self._set_timer()
        self.stepped.notify()

    def _step_if_due(self) -> None:
        if self._is_step_due:
            self._step()

    def _set_timer(self) -> None:
        if self._timer and (self.node.role is None or self.node.deadline < self._timer_due):
            self._timer.cancel()
            self._timer = None
        if self._timer is None and self.node.role is not None:
            self._timer_due = self.node.deadline
            delay = max(self._timer_due - time.monotonic(), 0.001)  # uvloop counts whole milliseconds
            self._timer = asyncio.get_running_loop().call_later(delay, self.tick)

    def _perform(self, effect: Effect) -> None:
        match effect:
            case effects.Send(link, message):
                if outbox := self._outboxes.get(link):
                    outbox.put(message)
            case effects.HangUp(link):
                if outbox := self._outboxes.pop(link, None):
                    outbox.close()
            case effects.Dial(link):
                outbox = self._outboxes[link] = _Outbox()
                self._links.spawn(self._follow(effect, outbox))
            case effects.Greet():
                self._greetings.spawn(self._greet(effect))
            case effects.Note(text, warning):
                logger.log(logging.WARNING if warning else logging.INFO, "%s", text)
            case _:
                self.handlers[type(effect)](effect)

    async def _greet(self, greet: effects.Greet) -> None:
        answer = await self._dialer.greet(greet.address, greet.greeting, greet.timeout_seconds)
        with self.hearing() as node:
            node.on_answer(greet.address, answer, greet.greeting.callee)

    async def _follow(self, dial: effects.Dial, outbox: _Outbox) -> None:
        async with self._dialer.channel(dial.address, dial.peer) as channel:
            try:
                await self._run_link(dial.link, outbox, Call(channel, "PeerService/Follow"), pb.Order, Node.on_order)
            except ProtocolError as error:
                logger.warning("Hanging up on the leader at %s: %s.", dial.address, error)

    async def _run_link(
        self, link: Link, outbox: _Outbox, stream: Stream, kind: type[M], deliver: Callable[[Node, Link, M], None]
    ) -> None:
        """Raises what was wrong with the other end's last message, if anything."""
        writer = self._tasks.spawn(outbox.drain_into(stream))
        reader = self._tasks.spawn(self._read(link, outbox, stream, kind, deliver))
        await outbox.closed.wait()
        if outbox.complaint:
            raise outbox.complaint
        # A server's last messages go out with its status. A client knows that they did when that status comes.
        await asyncio.wait([reader if isinstance(stream, Call) else writer], timeout=_FLUSH_SECONDS)

    async def _read(
        self, link: Link, outbox: _Outbox, stream: Stream, kind: type[M], deliver: Callable[[Node, Link, M], None]
    ) -> None:
        try:
            while (message := await stream.receive(kind)) is not None:
                with self.hearing() if kind is pb.Notice else self.acting() as node:
                    deliver(node, link, message)
        except StreamClosed as error:
            if error.code in REFUSALS and isinstance(stream, Call):
                logger.warning("The leader has hung up on this peer: %s.", error)
        except ProtocolError as error:
            outbox.complaint = error
        finally:
            self._outboxes.pop(link, None)
            outbox.close()
            with self.acting() as node:
                node.on_closed(link)
