"""Runs a node on asyncio: its clock, its greetings and its control streams.

An unexpected error in the node, or in a task that has no attempt to fail, halts the peer. The others see it die, and
its own trainers get the cause.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from averager.errors import OverLimit, ProtocolError, report_crash
from averager.swarm import effects
from averager.swarm.effects import Effect, StreamId
from averager.swarm.node import Node
from averager.swarm.roles.follower import Follower
from averager.swarm.status import status_of
from averager.tasks import Signal, Tasks
from averager.text import sentence
from averager.transport.dialer import Dialer
from averager.transport.streams import ERROR_STATUSES, Call, Stream, StreamClosed, ask_status
from averager.wire import pb
from averager.wire.checks import parse

logger = logging.getLogger("averager")

_FLUSH_SECONDS = 1.0  # for a stream's last messages, after hanging up
_MOST_QUEUED = 16_384


class _SendQueue:
    def __init__(self) -> None:
        self.queue: asyncio.Queue[pb.Notice | pb.Order | None] = asyncio.Queue()
        self.closed = asyncio.Event()
        self.error: ProtocolError | None = None

    def put(self, message: pb.Notice | pb.Order) -> None:
        if self.queue.qsize() < _MOST_QUEUED:
            self.queue.put_nowait(message)
        else:
            self.error = OverLimit(f"{_MOST_QUEUED:,} messages have not been read")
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
    def __init__(self, node: Node, dialer: Dialer) -> None:
        self.node, self.dialer = node, dialer
        self.tasks = Tasks(self.halt)
        self.updated = Signal()
        self.handlers: dict[type[Effect], Callable[[Any], None]] = {}  # for the effects that are not its own
        self.on_halt: Callable[[], None] = lambda: None
        self._queues: dict[StreamId, _SendQueue] = {}
        self._accepted_streams = itertools.count(1)
        self._greetings, self._dialled = Tasks(self.halt), Tasks(self.halt)
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0
        self._is_update_due = self._is_halted = False

    @contextmanager
    def input(self, *, batched: bool = False, can_wait: bool = False) -> Iterator[Node]:
        """Inputs to the node go inside this, and an update follows. Batched ones share an update, a moment later.

        Messages that every peer may send at once are batched, and so is any input from an effect's handler. One that
        can wait does so for the next update, which is a heartbeat away at most.
        """
        if not batched:
            self._update_if_due()  # else this input could overtake the effects of earlier ones
        with self._halting_on_error():
            self.node.advance(time.monotonic())
        with self._halting_on_error(passing=ProtocolError):
            yield self.node
        if can_wait:
            return
        was_due, self._is_update_due = self._is_update_due, True
        if not batched:
            self._update_if_due()
        elif not was_due:
            asyncio.get_running_loop().call_soon(self._update_if_due)

    def tick(self) -> None:
        self._timer = None
        with self.input():
            pass

    def halt(self, error: BaseException) -> None:
        if not self._is_halted:
            self._is_halted = True
            self.node.halt(sentence(report_crash("the peer", error)))
            for queue in self._queues.values():
                queue.close()
            self.updated.notify()
            self.on_halt()

    async def serve_follower(self, stream: Stream, hello: pb.Notice) -> None:
        stream_id, queue = next(self._accepted_streams), _SendQueue()
        with self.input(batched=True) as node:
            node.on_notice(stream_id, hello)
            self._queues[stream_id] = queue
        await self._run_stream(stream_id, queue, stream)

    async def status(self, *, forwarded: bool = False) -> pb.Status:
        """Only the leader knows the whole swarm, so a follower asks there."""
        node, role, status = self.node, self.node.role, None
        if isinstance(role, Follower) and role.leadership and not forwarded:
            with suppress(StreamClosed):
                async with self.dialer.channel(role.address, role.next_hop) as channel:
                    status = await ask_status(channel, node.clock.silence_seconds / 2, forwarded=not role.is_tunnelled)
        status = status or status_of(node)
        status.asked, status.troubles[:] = node.peers.me.id, node.troubles()
        return status

    async def stop(self) -> None:
        with self.input() as node:
            node.leave()
        for queue in self._queues.values():
            queue.close()
        await self._greetings.finish(0)
        await self._dialled.finish(2 * _FLUSH_SECONDS)

    @contextmanager
    def _halting_on_error(self, passing: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except passing:
            raise
        except Exception as error:
            self.halt(error)  # the caller goes on, and finds the node excluded

    def _update_if_due(self) -> None:
        is_due, self._is_update_due = self._is_update_due, False
        if is_due and not self._is_halted:
            with self._halting_on_error():
                for effect in self.node.update():
                    self._perform(effect)
            self._set_timer()
            self.updated.notify()

    def _set_timer(self) -> None:
        if self._timer and (self.node.role is None or self.node.clock.deadline < self._timer_due):
            self._timer.cancel()
            self._timer = None
        if self._timer is None and self.node.role is not None:
            self._timer_due = self.node.clock.deadline
            delay = max(self._timer_due - time.monotonic(), 0.001)  # uvloop counts whole milliseconds
            self._timer = asyncio.get_running_loop().call_later(delay, self.tick)

    def _perform(self, effect: Effect) -> None:
        match effect:
            case effects.Send(stream_id, message):
                if queue := self._queues.get(stream_id):
                    queue.put(message)
            case effects.HangUp(stream_id):
                if queue := self._queues.pop(stream_id, None):
                    queue.close()
            case effects.Dial(stream_id):
                queue = self._queues[stream_id] = _SendQueue()
                self._dialled.spawn(self._follow(effect, queue))
            case effects.Greet():
                self._greetings.spawn(self._greet(effect))
            case effects.Log(text, warning):
                logger.log(logging.WARNING if warning else logging.INFO, "%s", text)
            case _:
                self.handlers[type(effect)](effect)

    async def _greet(self, greet: effects.Greet) -> None:
        answer = await self.dialer.greet(greet.address, greet.greeting, greet.timeout_seconds)
        with self.input(batched=True) as node:
            node.on_answer(greet.address, answer, greet.greeting.callee)

    async def _follow(self, dial: effects.Dial, queue: _SendQueue) -> None:
        async with self.dialer.channel(dial.address, dial.peer) as channel:
            try:
                await self._run_stream(dial.stream, queue, Call(channel, "PeerService/Follow"))
            except ProtocolError as error:
                logger.warning("Hanging up on the leader at %s: %s.", dial.address, error)

    async def _run_stream(self, stream_id: StreamId, queue: _SendQueue, stream: Stream) -> None:
        """Raises what was wrong with the other end's last message, if anything."""
        writer = self.tasks.spawn(queue.drain_into(stream))
        reader = self.tasks.spawn(self._read(stream_id, queue, stream))
        await queue.closed.wait()
        if queue.error:
            raise queue.error
        # A server's last messages go out with its status. A client knows that its own did when that status comes.
        await asyncio.wait([reader if isinstance(stream, Call) else writer], timeout=_FLUSH_SECONDS)

    async def _read(self, stream_id: StreamId, queue: _SendQueue, stream: Stream) -> None:
        try:
            while (data := await stream.receive_bytes()) is not None:
                if isinstance(stream, Call):
                    with self.input() as node:
                        node.on_order(stream_id, parse(pb.Order, data))
                else:
                    notice = parse(pb.Notice, data)
                    with self.input(batched=True, can_wait=self.node.can_wait(notice)) as node:
                        node.on_notice(stream_id, notice)
        except StreamClosed as error:
            if error.code in ERROR_STATUSES and isinstance(stream, Call):
                logger.warning("The leader has hung up on this peer: %s.", error)
        except ProtocolError as error:
            queue.error = error
        finally:
            self._queues.pop(stream_id, None)
            queue.close()
            with self.input() as node:
                node.on_closed(stream_id)
