"""Keeps a trainer attached to a peer in another process: dialling, heartbeats, and dialling again."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import grpc

from averager.config.settings import DEFAULT_SILENCE_SECONDS
from averager.errors import AuthError, AveragerError, PeerError, ProtocolError
from averager.peer.attachment import LINGER_SECONDS
from averager.peer.trainer_service import SLOWEST_REDIAL_SECONDS
from averager.peer.transfer.pipes import Pipe, pull, push
from averager.swarm.membership.contacts import Cause, Trouble
from averager.swarm.state.ledger import Ledger
from averager.swarm.state.peers import HEARTBEATS_PER_SILENCE
from averager.tasks import Signal, Silence, Tasks, wait_briefly
from averager.transport.dialer import Dialer
from averager.transport.streams import REFUSALS, Call, StreamClosed
from averager.wire import pb
from averager.wire.checks import check_silence

logger = logging.getLogger("averager")

_FATAL: dict[Cause, type[AveragerError]] = {
    Cause.SECRET: AuthError,
    Cause.INVITE: AuthError,
    Cause.VERSION: PeerError,
    Cause.LIMIT: PeerError,
}


class Session:
    """One spell of being attached. Chunks have a connection of their own, so heartbeats never queue behind them."""

    def __init__(self, control: grpc.aio.Channel, bulk: grpc.aio.Channel) -> None:
        self.control = control
        self.bulk = bulk
        self.refusal: Trouble | None = None
        self.silence = Silence()
        self.silence_seconds = DEFAULT_SILENCE_SECONDS
        self.is_live = False

    def end(self) -> None:
        self.is_live = False
        self.silence.stop()


class Presence:
    def __init__(self, dialer: Dialer, address: str, trainer: pb.Trainer) -> None:
        self.trainer = trainer
        self.join_address = address
        self.ledger = Ledger()
        self.reasons: dict[str, str] = {}
        self.trouble = f"connecting to the peer at {address}"
        self.changed = Signal()
        self._dialer = dialer
        self._address = address
        self._peer_id = ""
        self._session: Session | None = None
        self._failure: Trouble | None = None
        self._news = asyncio.Event()  # the trainer's state has changed
        self._tasks = Tasks()
        self._transfers = Tasks()

    async def start(self) -> None:
        """Returns after the first try. It raises only what waiting cannot mend, so start order does not matter."""
        self._tasks.spawn(self._keep_attached())
        while not self.current and self._failure is None:
            await self.changed.wait()
        try:
            self._raise_if_shut_out()
        except AveragerError:
            await self.leave()
            raise

    @property
    def current(self) -> Session | None:
        return self._session if self._session and self._session.is_live else None

    async def session(self, unless: Callable[[], bool] = lambda: False) -> Session | None:
        """Waits until the trainer is attached. None if it leaves first, or the condition comes to hold."""
        while not (self.trainer.leaving or unless()):
            if session := self.current:
                return session
            self._raise_if_shut_out()
            await self.changed.wait()
        return None

    def pause(self, paused: bool) -> None:
        self.trainer.paused = paused
        self._news.set()

    def pull(self, wish: pb.StateRequest) -> Pipe:
        pipe = Pipe(self._silence_seconds)
        self._transfers.spawn(pull(self._channel(), wish, pipe))
        return pipe

    def push(self, ticket: str) -> Pipe:
        pipe = Pipe(self._silence_seconds)
        self._transfers.spawn(push(self._channel(), ticket, pipe))
        return pipe

    def _channel(self) -> grpc.aio.Channel:
        return self._dialer.channel(self._address, self._peer_id)

    @property
    def _silence_seconds(self) -> float:
        return self._session.silence_seconds if self._session else DEFAULT_SILENCE_SECONDS

    async def leave(self, *, clean: bool = True) -> None:
        if not clean and self._session:
            self._session.end()
        self.trainer.leaving = True
        self._news.set()
        self.changed.notify()
        await self._tasks.finish(LINGER_SECONDS if self.current else 0)
        await self._transfers.finish(SLOWEST_REDIAL_SECONDS)

    async def _keep_attached(self) -> None:
        pause = 0.05
        while not self.trainer.leaving:
            answer = await self._dialer.greet(self._address, None, DEFAULT_SILENCE_SECONDS / 2)
            if not isinstance(answer, Trouble):
                self._peer_id = answer.peer.id
                refusal = await self._attach()
                answer, pause = refusal or Trouble(Cause.PORT, "the connection was lost"), pause if refusal else 0.05
            if self.trainer.leaving:
                return
            self.trouble = f"cannot reach the peer at {self._address}: {answer.reason}"
            if self._failure is None:
                logger.warning("Cannot reach the peer at %s, and will keep trying: %s", self._address, answer.reason)
            self._failure = answer
            self.changed.notify()
            if answer.cause is Cause.INVITE:
                return  # nothing mends that, and a later trouble must not hide it
            await asyncio.sleep(pause)
            pause = min(2 * pause, SLOWEST_REDIAL_SECONDS)

    async def _attach(self) -> Trouble | None:
        """Returns at the session's end, with the peer's reason if it gave one."""
        async with self._channel() as control, self._channel() as bulk:
            session = self._session = Session(control, bulk)
            call = Call(control, "TrainerService/Attach")
            self._tasks.spawn(self._listen(call, session))
            speaker = self._tasks.spawn(self._speak(call, session))
            try:
                await session.silence.wait(lambda: session.silence_seconds, HEARTBEATS_PER_SILENCE)
            finally:
                session.end()
                speaker.cancel()
        return session.refusal

    async def _speak(self, call: Call, session: Session) -> None:
        with suppress(StreamClosed):
            await call.send(pb.Presence(trainer=self.trainer, ledger=self.ledger))
            while True:
                await wait_briefly(self._news, session.silence_seconds / HEARTBEATS_PER_SILENCE)
                self._news.clear()
                if session.silence.is_stopped:
                    return
                await call.send(pb.Presence(trainer=self.trainer))

    async def _listen(self, call: Call, session: Session) -> None:
        try:
            while (attached := await call.receive(pb.Attached)) is not None and not session.silence.is_stopped:
                self._take_in(attached, session)
        except StreamClosed as error:
            if error.code in REFUSALS:
                is_denied = error.code == grpc.StatusCode.PERMISSION_DENIED
                session.refusal = Trouble(Cause.INVITE if is_denied else Cause.LIMIT, str(error))
        except ProtocolError as error:
            logger.warning("Hanging up on the peer at %s: %s.", self._address, error)
        session.end()

    def _take_in(self, attached: pb.Attached, session: Session) -> None:
        check_silence(attached.silence_seconds)
        session.silence.heard()
        if attached.silence_seconds != session.silence_seconds:
            session.silence_seconds = attached.silence_seconds
            self._news.set()
        self.trainer.name, self.trainer.seniority = attached.trainer.name, attached.trainer.seniority
        self.join_address = attached.address
        self.reasons = {waiting.key: waiting.reason for waiting in attached.waiting}
        session.is_live, self.trouble, self._failure = True, "", None
        self.changed.notify()

    def _raise_if_shut_out(self) -> None:
        if self._failure and (error := _FATAL.get(self._failure.cause)):
            raise error(f"Cannot attach to the peer at {self._address}: {self._failure.reason}.")
