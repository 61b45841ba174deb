"""Joins the trainers' waiting calls to the node's plans and verdicts, and to the exchanges between them."""

import asyncio
import functools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from averager.compression.chunks import Encoded
from averager.compression.staging import Budget, EncodedVector
from averager.compression.vectors import Source
from averager.errors import OverLimit
from averager.exchange.exchange import Exchange
from averager.exchange.reducer import AttemptOver, Reduction
from averager.peer.driver import Driver
from averager.peer.remote_lanes import Connections
from averager.swarm import effects
from averager.tasks import Tasks
from averager.wire import pb

_ENDED_ATTEMPTS_KEPT = 256


@dataclass(frozen=True, slots=True)
class Mean:
    """A committed result, still encoded."""

    plan: pb.Plan
    chunks: Sequence[Encoded]
    bytes_sent: int


@dataclass(slots=True)
class _Call:
    serial: int
    source: Source
    outcome: asyncio.Future[Mean | pb.Refusal | None]  # None: withdrawn
    bytes_sent: int = 0


class Rounds:
    def __init__(self, driver: Driver, connections: Connections, budget: Budget, tasks: Tasks) -> None:
        self._budget = budget
        self._driver = driver
        self._view = driver.node.view
        self._connections = connections
        self._tasks = tasks
        self._calls: dict[tuple[str, str], _Call] = {}  # by trainer and key
        self._exchanges: dict[str, Exchange] = {}
        self._ended: deque[str] = deque(maxlen=_ENDED_ATTEMPTS_KEPT)
        driver.handlers |= {
            effects.StartExchange: lambda effect: self._start_exchange(effect.plan),
            effects.EndExchange: lambda effect: self._end_exchange(effect.plan, effect.commit),
            effects.Refuse: lambda effect: self._refuse(effect.refusal),
            effects.WriteOff: lambda effect: connections.drop(effect.peer),
        }

    async def contribute(
        self, offer: pb.Offer, manifest: Sequence[pb.TensorSpec], source: Source
    ) -> Mean | pb.Refusal | None:
        """Returns None if the offer is withdrawn. After it has returned, the source is not read again."""
        slot = offer.trainer, offer.key
        self._end_call(*slot, None)
        call = self._calls[slot] = _Call(offer.serial, source, asyncio.get_running_loop().create_future())
        with self._driver.acting() as node:
            node.member.offer(offer, manifest)
        try:
            return await call.outcome
        finally:
            if self._calls.get(slot) is call:
                self.withdraw(*slot)

    def withdraw(self, trainer: str, key: str) -> None:
        self._end_call(trainer, key, None)
        with self._driver.acting() as node:
            node.member.withdraw(trainer, key)

    def withdraw_all(self, trainer: str) -> None:
        for owner, key in list(self._calls):
            if owner == trainer:
                self.withdraw(owner, key)

    async def reduction(self, attempt: str) -> Reduction:
        """A sender may hear of a plan before its reducer does."""
        await self._driver.until(
            lambda: attempt in self._exchanges or attempt in self._ended, 2 * self._view.silence_seconds
        )
        exchange = self._exchanges.get(attempt)
        if exchange is None or exchange.reduction is None:
            raise AttemptOver
        return exchange.reduction

    def close(self) -> None:
        for exchange in list(self._exchanges.values()):
            self._end_exchange(exchange.plan, commit=False)
        self._connections.drop_all()

    # What exchanges tell. One that has ended is no longer heard.

    def staged(self, exchange: Exchange) -> None:
        with self._driver.acting() as node:
            node.member.measured(exchange.plan.attempt, exchange.flows())
            node.member.staged(exchange.plan.attempt)

    def measured(self, exchange: Exchange) -> None:
        self._driver.node.member.measured(exchange.plan.attempt, exchange.flows())

    def reduced(self, exchange: Exchange, norms: list[float]) -> None:
        with self._driver.acting() as node:
            node.member.reduced(exchange.plan.attempt, norms)

    def failed(
        self, exchange: Exchange, reason: str, *, reducer: str = "", bad_sender: str = "", bad_reducer: str = ""
    ) -> None:
        if exchange.plan.attempt not in self._exchanges:
            return
        if reducer not in ("", self._view.me.id) and not bad_sender:
            reason = f"the link to {self._view.name_of(reducer)} failed: {reason}"
            self._connections.drop(reducer)
        with self._driver.acting() as node:
            node.member.failed(exchange.plan.attempt, reason, reducer, bad_sender, bad_reducer)

    def unreadable(self, exchange: Exchange, reason: str) -> None:
        plan = exchange.plan
        with self._driver.acting() as node:
            for trainer, _ in list(self._planned_calls(plan)):
                node.member.refuse(trainer, plan.key, pb.FAULT_TENSOR, f"The tensors could not be read: {reason}")

    def _refuse(self, refusal: pb.Refusal) -> None:
        call = self._calls.get((refusal.trainer, refusal.key))
        if call and call.serial == refusal.serial:
            self._end_call(refusal.trainer, refusal.key, refusal)

    def _start_exchange(self, plan: pb.Plan) -> None:
        sources = {trainer: call.source for trainer, call in self._planned_calls(plan)}
        # An embedded trainer's own mean is as much its own business as its tensors are.
        is_own = any(not isinstance(source, EncodedVector) for source in sources.values())
        try:
            exchange = Exchange(plan, self._view.me.id, sources, Budget() if is_own else self._budget, self)
        except (OverLimit, MemoryError) as error:
            self._ended.append(plan.attempt)
            asyncio.get_running_loop().call_soon(self._decline, plan, f"there is no room for the mean: {error}")
            return
        self._exchanges[plan.attempt] = exchange
        open_lane = functools.partial(self._connections.open_lane, plan.attempt)
        exchange.start(self._tasks, open_lane, self._view.heartbeat_seconds)

    def _decline(self, plan: pb.Plan, reason: str) -> None:
        with self._driver.acting() as node:
            node.member.failed(plan.attempt, reason, self._view.me.id)
            for trainer, _ in list(self._planned_calls(plan)):
                node.member.refuse(trainer, plan.key, pb.FAULT_PEER, f"At this trainer's peer {reason}.")

    def _end_exchange(self, plan: pb.Plan, commit: bool) -> None:
        self._ended.append(plan.attempt)
        if (exchange := self._exchanges.pop(plan.attempt, None)) is None:
            return
        chunks = exchange.close()
        for trainer, call in list(self._planned_calls(plan)):
            call.bytes_sent += exchange.bytes_sent
            if commit:
                self._end_call(trainer, plan.key, Mean(plan, chunks, call.bytes_sent))

    def _planned_calls(self, plan: pb.Plan) -> Iterator[tuple[str, _Call]]:
        me, key = self._view.me.id, plan.key
        for contribution in plan.contributions:
            call = self._calls.get((contribution.trainer, key)) if contribution.peer == me else None
            if call and call.serial == contribution.serial:
                yield contribution.trainer, call

    def _end_call(self, trainer: str, key: str, outcome: Mean | pb.Refusal | None) -> None:
        call = self._calls.pop((trainer, key), None)
        if call and not call.outcome.done():
            call.outcome.set_result(outcome)
