"""One attempt at one peer: every share goes out and comes back at once, and the mean is staged still encoded."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from averager.compression.codecs import Encoded, encode
from averager.compression.vectors import Source
from averager.errors import ProtocolError
from averager.exchange.lanes import Lane, LaneBroken, OwnLane, SendingStopped
from averager.exchange.meter import FlowMeter
from averager.exchange.reduction import AttemptOver, Reduction, exact_from, require_range, share_ranges
from averager.swarm.plans import most_precise
from averager.tasks import Signal, Tasks, wait_briefly
from averager.v1 import swarm_pb2 as pb
from averager.v1.tensor_pb2 import DTYPE_FLOAT32
from averager.vector import encoded_size

logger = logging.getLogger(__name__)

# How far uploads may run ahead of their means, over all lanes. It fills 600 Mbit/s at a round trip of 100 ms.
_WINDOW_BYTES = 8 * 2**20
_SMALLEST_WINDOW_CHUNKS = 3

# Lanes are looked at twice a heartbeat. A probe costs a TLS handshake, on links that may well be full already.
_LOOKS_BEFORE_PROBE = 4
_LOOKS_BETWEEN_PROBES = 12


class Observer(Protocol):
    def staged(self, exchange: "Exchange") -> None: ...

    def measured(self, exchange: "Exchange") -> None: ...

    def failed(self, exchange: "Exchange", reason: str, reducer: str) -> None:
        """`reducer` is the peer to blame, if there is one."""

    def unreadable(self, exchange: "Exchange", reason: str) -> None:
        """This peer's own work failed, so another attempt would fail too."""


@dataclass(slots=True)
class _Route:
    reducer: str
    lane: Lane
    ranges: list[tuple[int, int]]
    meter: FlowMeter
    mean: list[Encoded] = field(default_factory=list)
    advanced: Signal = field(default_factory=Signal)
    still_looks: int = 0  # since the last chunk arrived


class Exchange:
    def __init__(self, plan: pb.Plan, me: str, sources: Mapping[str, Source], observer: Observer) -> None:
        """`sources` holds the vector of each of this peer's trainers in the plan."""
        self.plan = plan
        self._me = me
        self._observer = observer
        self._contributes = bool(sources)
        own = [c for c in plan.contributions if c.peer == me and c.weight]
        own_weight = sum(contribution.weight for contribution in own)
        self._parts = [(sources[c.trainer], c.weight / own_weight) for c in own]
        self._dtype = most_precise(c.wire_dtype for c in own) if own else plan.result_dtype
        self._exact_from = exact_from(plan)
        chunk_bytes = encoded_size(plan.chunk_values, self._dtype)
        self._window_chunks = max(_WINDOW_BYTES // (chunk_bytes * max(len(plan.shares), 1)), _SMALLEST_WINDOW_CHUNKS)
        self._routes: list[_Route] = []
        self._uploaded_bytes = 0
        self._over = asyncio.Event()
        share = next((share for share in plan.shares if share.peer == me), None)
        self.reduction = None if share is None else Reduction(plan, share, self._on_bad_upload)

    def start(self, tasks: Tasks, open_lane: Callable[[str], Lane], heartbeat_seconds: float) -> None:
        for share in self.plan.shares if self._contributes else ():
            own = self.reduction if share.peer == self._me else None
            lane = OwnLane(own, self._me) if own else open_lane(share.peer)
            ranges = share_ranges(self.plan, share)
            route = _Route(share.peer, lane, ranges, FlowMeter(share.peer, len(ranges), is_upload=False))
            self._routes.append(route)
            tasks.spawn(self._guard(route, self._upload(route)))
            tasks.spawn(self._guard(route, self._download(route)))
        tasks.spawn(self._watch(tasks, heartbeat_seconds))

    def close(self) -> list[Encoded]:
        """Ends every stream and task, reads no source again, and returns what is staged."""
        self._over.set()
        routes, self._routes, self._parts = self._routes, [], []
        for route in routes:
            route.lane.close()
            route.advanced.notify()
        if self.reduction:
            self.reduction.close()
        return [chunk for route in routes for chunk in route.mean]

    @property
    def bytes_sent(self) -> int:
        return self._uploaded_bytes + (self.reduction.bytes_sent if self.reduction else 0)

    def flows(self) -> list[pb.Flow]:
        uploads = self.reduction.meters.values() if self.reduction else ()
        means = [route.meter for route in self._routes if route.reducer != self._me]
        return [meter.flow() for meter in (*uploads, *means)]

    async def _upload(self, route: _Route) -> None:
        for index, (start, stop) in enumerate(route.ranges if self._parts else ()):
            while index >= len(route.mean) + self._window_chunks and not self._over.is_set():
                await route.advanced.wait()
            if self._over.is_set():
                return
            chunk = self._encode(start, stop)
            await route.lane.send(chunk)
            if route.reducer != self._me:
                self._uploaded_bytes += chunk.size_bytes
        await route.lane.finish_sending()

    def _encode(self, start: int, stop: int) -> Encoded:
        """Several trainers on one peer cross the network as one."""
        (source, weight), *rest = self._parts
        values = source.read(start, stop)
        if rest:
            values = values * weight
            for source, weight in rest:
                values.add_(source.read(start, stop).to(values.device), alpha=weight)
        return encode(values, DTYPE_FLOAT32 if start >= self._exact_from else self._dtype, start)

    async def _download(self, route: _Route) -> None:
        for expected in route.ranges:
            route.meter.start_waiting()
            chunk, ready_seconds = await route.lane.receive()
            route.meter.arrived(ready_seconds)
            require_range(chunk, expected)
            route.mean.append(chunk)
            route.advanced.notify()
            route.still_looks = 0
        if not self._over.is_set() and all(len(r.mean) == len(r.ranges) for r in self._routes):
            self._observer.staged(self)

    async def _watch(self, tasks: Tasks, heartbeat_seconds: float) -> None:
        """Slow is not dead, so there is no transfer timeout. A lane that stands still is probed instead."""
        if self._contributes and not self.plan.shares:
            self._observer.staged(self)  # the tensors are all empty
        while True:
            await wait_briefly(self._over, heartbeat_seconds / 2)
            if self._over.is_set():
                return
            self._observer.measured(self)
            for route in self._routes:
                route.still_looks += len(route.mean) < len(route.ranges)
                if route.still_looks % _LOOKS_BETWEEN_PROBES == _LOOKS_BEFORE_PROBE:
                    tasks.spawn(self._guard(route, self._probe(route)))

    def _on_bad_upload(self, sender: str, error: Exception) -> None:
        self._observer.failed(self, f"the chunks of peer {sender} could not be summed: {error}", self._me)

    async def _probe(self, route: _Route) -> None:
        before = len(route.mean)
        try:
            await route.lane.probe()
        except LaneBroken:
            if len(route.mean) == before:
                raise

    async def _guard(self, route: _Route, work: Coroutine[Any, Any, None]) -> None:
        """A failure tears nothing down: others would blame this peer for streams that it cut."""
        try:
            await work
        except SendingStopped:
            pass
        except AttemptOver:
            self._observer.failed(self, "a reducer has dropped the attempt", "")
        except (LaneBroken, ProtocolError) as error:
            self._observer.failed(self, str(error), route.reducer)
        except (RuntimeError, MemoryError) as error:  # how torch reports a device's trouble
            logger.debug("A chunk could not be converted", exc_info=True)
            self._observer.unreadable(self, str(error))
