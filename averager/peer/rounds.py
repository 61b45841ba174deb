"""Joins the trainers' waiting calls to the node's plans and verdicts, and to the exchanges between them.

- A trainer has at most one waiting call for each key, and each call is answered once.
- A call gets a mean only from a plan that names its serial and phase. A round's last phase must be committed.
"""

import asyncio
import functools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from averager.compression.chunks import Mean
from averager.compression.staging import Budget, EncodedVector, Recycler, keep_chunks_in_the_heap
from averager.compression.vectors import Source
from averager.errors import OverLimit, TensorError, report_crash
from averager.exchange.exchange import Exchange
from averager.exchange.reducer import AttemptOver
from averager.exchange.window import Windows
from averager.peer.driver import Driver
from averager.peer.remote_lanes import Connections, RemoteLane, serve_lane
from averager.swarm import effects
from averager.tasks import Signal, Spawn
from averager.transport.streams import Stream, StreamClosed
from averager.wire import pb

Outcome = Mean | pb.Refusal | None  # None: the offer was withdrawn

_ENDED_ATTEMPTS_KEPT = 256
_MOST_CRASHES = 3  # attempts of one call that may fail unexpectedly, before the call does


@dataclass(slots=True)
class _Waiter:
    serial: int
    phase: pb.Phase.ValueType
    source: Source
    outcome: asyncio.Future[Outcome]
    bytes_sent: int = 0
    crashed_attempts: set[str] = field(default_factory=set)


class Rounds:
    def __init__(self, driver: Driver, budget: Budget) -> None:
        self._driver, self._node, self._budget = driver, driver.node, budget
        self._connections, self._recycler, self._windows = Connections(driver), Recycler(), Windows()
        keep_chunks_in_the_heap()
        self._waiters: dict[tuple[str, str], _Waiter] = {}  # by trainer and key
        self.keepers: dict[str, Callable[[Mean], None]] = {}  # what takes each one's means, by id
        self._exchanges: dict[str, Exchange] = {}
        self._ended: deque[str] = deque(maxlen=_ENDED_ATTEMPTS_KEPT)
        self._news = weakref.WeakValueDictionary[str, Signal]()  # of the attempts that lanes wait for
        driver.on_halt = self.close
        driver.handlers |= {
            effects.StartExchange: lambda effect: self._start_exchange(effect.plan),
            effects.HandOver: lambda effect: self._hand_over(effect.plan),
            effects.EndExchange: lambda effect: self._end_exchange(effect.plan, effect.commit),
            effects.Refuse: lambda effect: self._refuse(effect.refusal),
            effects.Disconnect: lambda effect: self._connections.drop(effect.peer),
        }

    async def contribute(self, offer: pb.Offer, manifest: Sequence[pb.TensorSpec], source: Source) -> Outcome:
        """After this has returned, the source is not read again."""
        if self._node.exclusion:
            return self._node.exclusion
        slot = offer.trainer, offer.key
        self._answer(*slot, None)
        outcome = asyncio.get_running_loop().create_future()
        waiter = self._waiters[slot] = _Waiter(offer.serial, offer.phase, source, outcome)
        with self._driver.input() as node:
            node.member.offer(offer, manifest)
        try:
            return await waiter.outcome
        finally:
            if self._waiters.get(slot) is waiter:
                self.withdraw(*slot)

    def withdraw(self, trainer: str, key: str) -> None:
        self._answer(trainer, key, None)
        with self._driver.input() as node:
            node.member.withdraw(trainer, key)

    def withdraw_all(self, trainer: str) -> None:
        for key in [key for owner, key in self._waiters if owner == trainer]:
            self.withdraw(trainer, key)

    async def serve_lane(self, stream: Stream, header: pb.UploadHeader) -> None:
        opened_at = time.monotonic()
        try:
            if (exchange := await self._exchange_for(header.attempt)) is None or exchange.reducer is None:
                raise AttemptOver
            await serve_lane(stream, exchange.reducer, header, opened_at, self._spawner_for(exchange.plan))
        except (asyncio.CancelledError, StreamClosed):
            with self._driver.input(batched=True) as node:
                node.member.on_lane_lost(header.attempt)
            raise

    def close(self) -> None:
        for slot in list(self._waiters):
            self._answer(*slot, self._node.exclusion)
        for exchange in list(self._exchanges.values()):
            self._end_exchange(exchange.plan, commit=False)
        self._connections.drop_all()
        self._recycler = Recycler()

    async def _exchange_for(self, attempt: str) -> Exchange | None:
        """A sender may hear of a plan before its reducer does, or be ready before the reducer's own trainers."""
        head_starts = self._node.member.head_starts

        def is_known() -> bool:
            return attempt in self._exchanges or attempt in self._ended

        if not is_known() and head_starts.forecasts.get(attempt):
            with self._driver.input(batched=True):
                head_starts.on_lane(attempt)
        news = self._news.setdefault(attempt, Signal())
        await news.until(is_known, 2 * self._node.clock.silence_seconds)
        await news.until(lambda: is_known() or not head_starts.forecasts.get(attempt))
        return self._exchanges.get(attempt)

    def _start_exchange(self, plan: pb.Plan) -> None:
        if not self._node.member.knows(plan.attempt):
            return  # the same update has ended it, perhaps because one of its reducers has left the roster
        self._wake_lanes(plan)
        sources = {trainer: waiter.source for trainer, waiter in self._waiters_in(plan).items()}
        # The budget is for what a peer holds for others. An embedded trainer's or a keeper's own mean does not count.
        is_for_others = all(isinstance(s, EncodedVector) and s.budget is self._budget for s in sources.values())
        budget = Budget() if self._keepers_in(plan) else self._budget if is_for_others else self._recycler
        try:
            exchange = Exchange(plan, self._node.peers.me.id, sources, budget, functools.partial(self._report, plan))
        except (OverLimit, MemoryError) as error:
            self._ended.append(plan.attempt)
            self._fail(plan, f"there is no room for the mean: {error}", sources)
            return
        self._exchanges[plan.attempt] = exchange
        open_lane = functools.partial(RemoteLane, self._connections, plan.attempt)
        exchange.start(self._spawner_for(plan), open_lane, self._windows, self._node.clock.heartbeat_seconds)

    def _hand_over(self, plan: pb.Plan) -> None:
        if exchange := self._exchanges.get(plan.attempt):
            chunks = exchange.mean()
            for trainer, waiter in self._waiters_in(plan).items():
                self._answer(trainer, plan.key, Mean(plan, chunks, waiter.bytes_sent + exchange.bytes_sent))

    def _end_exchange(self, plan: pb.Plan, commit: bool) -> None:
        self._ended.append(plan.attempt)
        self._wake_lanes(plan)
        if commit:
            self._hand_over(plan)
        if (exchange := self._exchanges.pop(plan.attempt, None)) is None:
            return
        for receive in self._keepers_in(plan) if commit else ():
            receive(Mean(plan, exchange.mean(), 0))
        exchange.close()
        for waiter in self._waiters_in(plan).values():
            waiter.bytes_sent += exchange.bytes_sent

    def _wake_lanes(self, plan: pb.Plan) -> None:
        if news := self._news.get(plan.attempt):
            news.notify()

    def _report(self, plan: pb.Plan, progress: pb.Progress) -> None:
        if plan.attempt not in self._exchanges:
            return
        progress.attempt = plan.attempt
        if progress.reducer not in ("", self._node.peers.me.id) and not progress.bad_sender:
            progress.reason = f"the link to {self._node.peers.name_of(progress.reducer)} failed: {progress.reason}"
            if self._node.member.holds(plan.attempt):  # a head start is no reason to cut the lanes of other keys
                self._connections.drop(progress.reducer)
        with self._driver.input() if progress.stage or progress.norms else nullcontext():  # flows alone need no update
            self._node.member.on_progress(progress)

    def _spawner_for(self, plan: pb.Plan) -> Spawn:
        return functools.partial(self._driver.tasks.spawn, on_failure=functools.partial(self._on_error, plan))

    def _on_error(self, plan: pb.Plan, error: BaseException) -> None:
        """Unreadable tensors end their calls at once. Any other error fails the attempt, and the next may succeed."""
        waiters = self._waiters_in(plan) if plan.attempt in self._exchanges else {}
        if isinstance(error, TensorError):
            with self._driver.input() as node:
                for trainer in waiters:
                    node.member.refuse(trainer, plan.key, pb.FAULT_TENSOR, str(error))
            return
        for waiter in waiters.values():
            waiter.crashed_attempts.add(plan.attempt)
        hopeless = [trainer for trainer, waiter in waiters.items() if len(waiter.crashed_attempts) >= _MOST_CRASHES]
        self._fail(plan, report_crash("a task of the exchange", error), hopeless)

    def _fail(self, plan: pb.Plan, reason: str, refused_trainers: Iterable[str]) -> None:
        """For this peer's own failure. It names itself as the reducer at fault, and so loses its share for a while."""
        with self._driver.input(batched=True) as node:
            me = node.peers.me.id
            node.member.on_progress(pb.Progress(attempt=plan.attempt, stage=pb.STAGE_FAILED, reason=reason, reducer=me))
            for trainer in refused_trainers:
                node.member.refuse(trainer, plan.key, pb.FAULT_PEER, f"At this trainer's peer {reason}.")

    def _refuse(self, refusal: pb.Refusal) -> None:
        waiter = self._waiters.get((refusal.trainer, refusal.key))
        if waiter and waiter.serial == refusal.serial:
            self._answer(refusal.trainer, refusal.key, refusal)

    def _waiters_in(self, plan: pb.Plan) -> dict[str, _Waiter]:
        own = (c for c in plan.contributions if c.peer == self._node.peers.me.id)
        found = ((c, self._waiters.get((c.trainer, plan.key))) for c in own)
        return {c.trainer: w for c, w in found if w and (w.serial, w.phase) == (c.serial, plan.phase)}

    def _keepers_in(self, plan: pb.Plan) -> list[Callable[[Mean], None]]:
        return [self.keepers[c.trainer] for c in plan.contributions if c.trainer in self.keepers]

    def _answer(self, trainer: str, key: str, outcome: Outcome) -> None:
        waiter = self._waiters.pop((trainer, key), None)
        if waiter and not waiter.outcome.done():
            waiter.outcome.set_result(outcome)
