"""Runs a node on asyncio: its clock, its greetings and its control streams."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from averager.rpc.dialer import Dialer
from averager.rpc.streams import Call, Stream, StreamClosed
from averager.swarm import effects
from averager.swarm.effects import Effect, Link
from averager.swarm.node import Node
from averager.tasks import Signal, Tasks
from averager.v1 import peer_pb2_grpc
from averager.v1 import swarm_pb2 as pb

logger = logging.getLogger("averager")

_FLUSH_SECONDS = 1.0  # for a stream's last messages, after hanging up


class _Outbox:
    def __init__(self) -> None:
        self.queue: asyncio.Queue[pb.Notice | pb.Order | None] = asyncio.Queue()
        self.closed = asyncio.Event()

    def close(self) -> None:
        self.queue.put_nowait(None)
        self.closed.set()

    async def drain_into(self, stream: Stream[Any, Any]) -> None:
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

    @contextmanager
    def acting(self) -> Iterator[Node]:
        """Every input to the node goes inside this. Handlers of effects must not use it."""
        self.node.advance(time.monotonic())
        try:
            yield self.node
        finally:
            for effect in self.node.step():
                self._perform(effect)
            self._set_timer()
            self.stepped.notify()

    async def until(self, condition: Callable[[], bool], timeout_seconds: float | None = None) -> None:
        """Waits until a condition on the node holds, or the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while not condition():
                    await self.stepped.wait()

    async def serve_follower(self, stream: Stream[pb.Order, pb.Notice], hello: pb.Notice) -> None:
        link = next(self._accepted_links)
        outbox = self._outboxes[link] = _Outbox()
        with self.acting() as node:
            node.on_notice(link, hello)
        await self._run_link(link, outbox, stream, Node.on_notice)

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
                    outbox.queue.put_nowait(message)
            case effects.HangUp(link):
                if outbox := self._outboxes.pop(link, None):
                    outbox.close()
            case effects.Dial(link, address):
                outbox = self._outboxes[link] = _Outbox()
                self._links.spawn(self._follow(link, outbox, address))
            case effects.Greet():
                self._greetings.spawn(self._greet(effect))
            case effects.Note(text, warning):
                logger.log(logging.WARNING if warning else logging.INFO, "%s", text)
            case _:
                self.handlers[type(effect)](effect)

    async def _greet(self, greet: effects.Greet) -> None:
        answer = await self._dialer.greet(greet.address, greet.greeting, greet.timeout_seconds)
        with self.acting() as node:
            node.on_answer(greet.address, answer, greet.greeting.callee)

    async def _follow(self, link: Link, outbox: _Outbox, address: str) -> None:
        async with self._dialer.channel(address) as channel:
            call: Call[pb.Notice, pb.Order] = Call(peer_pb2_grpc.PeerServiceStub(channel).Follow())
            await self._run_link(link, outbox, call, Node.on_order)

    async def _run_link(
        self,
        link: Link,
        outbox: _Outbox,
        stream: Stream[Any, Any],
        deliver: Callable[[Node, Link, Any], None],
    ) -> None:
        writer = self._tasks.spawn(outbox.drain_into(stream))
        reader = self._tasks.spawn(self._read(link, outbox, stream, deliver))
        await outbox.closed.wait()
        # A server's last messages go out with its status. A client knows that they did when that status comes.
        await asyncio.wait([reader if isinstance(stream, Call) else writer], timeout=_FLUSH_SECONDS)

    async def _read(
        self,
        link: Link,
        outbox: _Outbox,
        stream: Stream[Any, Any],
        deliver: Callable[[Node, Link, Any], None],
    ) -> None:
        try:
            with suppress(StreamClosed):
                while (message := await stream.receive()) is not None:
                    with self.acting() as node:
                        deliver(node, link, message)
        finally:
            self._outboxes.pop(link, None)
            outbox.close()
            with self.acting() as node:
                node.on_closed(link)
