"""Keeps a trainer attached to a peer in another process: dialling, heartbeats, and dialling again.

- At most one session is live, and one that has ended is never live again.
- It dials until the trainer leaves, the invite is refused, or one of its own tasks fails.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import grpc

from averager.config.settings import DEFAULT_SILENCE_SECONDS
from averager.errors import AuthError, AveragerError, PeerError, ProtocolError, report_crash
from averager.peer.attachment import LINGER_SECONDS
from averager.peer.trainer_service import SLOWEST_REDIAL_SECONDS
from averager.swarm.state import Ledger
from averager.tasks import Signal, Silence, Tasks, wait_briefly
from averager.transport.dialer import Dialer
from averager.transport.pipes import Pipe
from averager.transport.streams import ERROR_STATUSES, Call, StreamClosed
from averager.wire import pb
from averager.wire.checks import check_silence
from averager.wire.greetings import HEARTBEATS_PER_SILENCE, Cause, DialFailure

logger = logging.getLogger("averager")


_FATAL = {Cause.SECRET: AuthError, Cause.INVITE: AuthError, Cause.VERSION: PeerError, Cause.REFUSED: PeerError}


@dataclass
class Session:
    """One period of being attached. Chunks have a connection of their own, so heartbeats never queue behind them."""

    control: grpc.aio.Channel
    bulk: grpc.aio.Channel
    silence: Silence = field(default_factory=Silence)
    silence_seconds: float = DEFAULT_SILENCE_SECONDS
    refusal: DialFailure | None = None
    is_live: bool = False

    def end(self) -> None:
        self.is_live = False
        self.silence.stop()


class ServerConnection:
    def __init__(self, dialer: Dialer, address: str, trainer: pb.Trainer) -> None:
        self.trainer = trainer
        self.join_address = address
        self.ledger = Ledger()
        self.reasons: dict[str, str] = {}
        self.trouble = f"connecting to the peer at {address}"
        self.changed = Signal()
        self.peer = pb.PeerInfo()  # the server, as of its last greeting
        self._dialer, self._address = dialer, address
        self._session: Session | None = None
        self._failure: DialFailure | None = None
        self._trainer_changed = asyncio.Event()
        self._has_given_up = False
        self._tasks, self._transfers = Tasks(self._crash), Tasks(self._crash)

    async def start(self) -> Self:
        """Returns after the first try. It raises only what waiting cannot fix, so start order does not matter."""
        self._tasks.spawn(self._keep_attached())
        try:
            await self.changed.until(lambda: self.current or self._failure)
            self._raise_if_fatal()
        except (AveragerError, asyncio.CancelledError):
            await self.leave(clean=False)
            raise
        return self

    @property
    def current(self) -> Session | None:
        return self._session if self._session and self._session.is_live else None

    async def session(self, unless: Callable[[], bool] = lambda: False) -> Session | None:
        """Waits until the trainer is attached. None if it leaves first, or the condition comes to hold."""
        while not (self.trainer.leaving or unless()):
            if session := self.current:
                return session
            self._raise_if_fatal()
            await self.changed.wait()
        return None

    def pause(self, paused: bool) -> None:
        self.trainer.paused = paused
        self._trainer_changed.set()

    def transfer(self, carry: Callable[[grpc.aio.Channel, Pipe], Coroutine[Any, Any, None]]) -> Pipe:
        """A pipe to or from the server, on a connection of its own."""
        pipe = Pipe(self._session.silence_seconds if self._session else DEFAULT_SILENCE_SECONDS)
        self._transfers.spawn(carry(self._channel(), pipe))
        return pipe

    async def leave(self, *, clean: bool = True) -> None:
        if not clean and self._session:
            self._session.end()
        self.trainer.leaving = True
        self._trainer_changed.set()
        self.changed.notify()
        await self._tasks.finish(LINGER_SECONDS if self.current else 0)
        await self._transfers.finish(SLOWEST_REDIAL_SECONDS)

    async def _keep_attached(self) -> None:
        pause = 0.05
        while not (self.trainer.leaving or self._has_given_up):
            answer = await self._dialer.greet(self._address, None, DEFAULT_SILENCE_SECONDS / 2)
            if not isinstance(answer, DialFailure):
                self.peer = answer.peer
                refusal = await self._attach()
                answer = refusal or DialFailure(Cause.PORT, "the connection was lost")
                pause = pause if refusal else 0.05
            if self.trainer.leaving or self._has_given_up:
                return
            if self._failure is None:
                logger.warning("Cannot reach the peer at %s, and will keep trying: %s", self._address, answer.reason)
            self._set_failure(answer, is_final=answer.cause is Cause.INVITE)
            await asyncio.sleep(pause)
            pause = min(2 * pause, SLOWEST_REDIAL_SECONDS)

    def _set_failure(self, failure: DialFailure, *, is_final: bool) -> None:
        self.trouble = f"cannot reach the peer at {self._address}: {failure.reason}"
        self._failure, self._has_given_up = failure, is_final
        self.changed.notify()

    def _crash(self, error: BaseException) -> None:
        self._set_failure(DialFailure(Cause.REFUSED, report_crash("this trainer's connection", error)), is_final=True)
        if self._session:
            self._session.end()

    def _channel(self) -> grpc.aio.Channel:
        return self._dialer.channel(self._address, self.peer.id)

    async def _attach(self) -> DialFailure | None:
        """Returns at the session's end, with the peer's reason if it gave one."""
        async with self._channel() as control, self._channel() as bulk:
            session = self._session = Session(control, bulk)
            if self._has_given_up:
                return None
            call = Call(control, "TrainerService/Attach")
            self._tasks.spawn(self._receive_heartbeats(call, session))
            sender = self._tasks.spawn(self._send_heartbeats(call, session))
            try:
                await session.silence.wait(lambda: session.silence_seconds, HEARTBEATS_PER_SILENCE)
            finally:
                session.end()
                sender.cancel()
        return session.refusal

    async def _send_heartbeats(self, call: Call, session: Session) -> None:
        with suppress(StreamClosed):
            await call.send(pb.Presence(trainer=self.trainer, ledger=self.ledger))
            while True:
                await wait_briefly(self._trainer_changed, session.silence_seconds / HEARTBEATS_PER_SILENCE)
                self._trainer_changed.clear()
                if session.silence.is_stopped:
                    return
                await call.send(pb.Presence(trainer=self.trainer))

    async def _receive_heartbeats(self, call: Call, session: Session) -> None:
        try:
            while (attached := await call.receive(pb.Attached)) is not None and not session.silence.is_stopped:
                self._on_attached(attached, session)
        except StreamClosed as error:
            if error.code in ERROR_STATUSES:
                is_denied = error.code == grpc.StatusCode.PERMISSION_DENIED
                session.refusal = DialFailure(Cause.INVITE if is_denied else Cause.REFUSED, str(error))
        except ProtocolError as error:
            logger.warning("Hanging up on the peer at %s: %s.", self._address, error)
        session.end()

    def _on_attached(self, attached: pb.Attached, session: Session) -> None:
        check_silence(attached.silence_seconds)
        session.silence.heard()
        if attached.silence_seconds != session.silence_seconds:
            session.silence_seconds = attached.silence_seconds
            self._trainer_changed.set()
        self.trainer.name, self.trainer.seniority = attached.trainer.name, attached.trainer.seniority
        self.join_address = attached.address
        self.reasons = {waiting.key: waiting.reason for waiting in attached.waiting}
        session.is_live, self.trouble, self._failure = True, "", None
        self.changed.notify()

    def _raise_if_fatal(self) -> None:
        if self._failure and (error := _FATAL.get(self._failure.cause)):
            raise error(f"Cannot attach to the peer at {self._address}: {self._failure.reason}.")
