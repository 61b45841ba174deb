"""One attempt at one peer: every share goes out and comes back at once, and the mean is staged still encoded."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from averager.compression.chunks import Encoded, encode
from averager.compression.staging import Budget, EncodedVector
from averager.compression.vectors import Source
from averager.errors import ProtocolError
from averager.exchange.lanes import Lane, LaneBroken, OwnLane, SendingStopped, UploadRefused
from averager.exchange.meter import FlowMeter
from averager.exchange.parts import Part, exact_from, parts_of, share_ranges, weighted_sum
from averager.exchange.reducer import AttemptOver, Reduction, require_range
from averager.swarm.links.shares import length_of
from averager.tasks import Signal, Tasks, wait_briefly
from averager.wire import pb
from averager.wire.vector import encoded_size

logger = logging.getLogger(__name__)

# How far uploads may run ahead of their means, over all lanes. Too far, and they crowd the means out until the end,
# when each link has fewer streams to keep it full. The largest window fills 600 Mbit/s at a round trip of 100 ms.
_WINDOWS_A_VECTOR = 8
_SMALLEST_WINDOW_BYTES = 2 * 2**20
_LARGEST_WINDOW_BYTES = 8 * 2**20
_SMALLEST_WINDOW_RANGES = 3

# Lanes are looked at twice a heartbeat. A probe costs a TLS handshake, on links that may well be full already.
_LOOKS_BEFORE_PROBE = 4
_LOOKS_BETWEEN_PROBES = 12


class Observer(Protocol):
    def staged(self, exchange: "Exchange") -> None: ...

    def measured(self, exchange: "Exchange") -> None: ...

    def reduced(self, exchange: "Exchange", norms: list[float]) -> None: ...

    def failed(
        self, exchange: "Exchange", reason: str, *, reducer: str = "", bad_sender: str = "", bad_reducer: str = ""
    ) -> None:
        """The peer to blame, if there is one, is named as in `Progress`."""

    def unreadable(self, exchange: "Exchange", reason: str) -> None:
        """This peer's own work failed, so another attempt would fail too."""


@dataclass(slots=True)
class _Route:
    reducer: str
    lane: Lane
    ranges: list[tuple[int, int]]
    meter: FlowMeter
    received: int = 0
    advanced: Signal = field(default_factory=Signal)
    still_looks: int = 0  # since the last chunk arrived


class Exchange:
    def __init__(
        self, plan: pb.Plan, me: str, sources: Mapping[str, Source], budget: Budget, observer: Observer
    ) -> None:
        """`sources` holds the vector of each of this peer's trainers in the plan."""
        self.plan = plan
        self._me = me
        self._observer = observer
        self._sources = dict(sources)
        self._parts = [part for part in parts_of(plan) if part.peer == me]
        self._exact_from = exact_from(plan)
        self._routes: list[_Route] = []
        self._uploaded_bytes = 0
        self._over = asyncio.Event()
        share = next((share for share in plan.shares if share.peer == me), None)
        start, stop = (share.start, share.stop) if share and not sources else (0, length_of(plan.shares))
        staged = EncodedVector(start, stop, plan.result_dtype, self._exact_from, budget)
        self._staged: EncodedVector | None = staged
        self.reduction = share and Reduction(plan, share, staged, self._on_bad_upload, self._on_norms)

    def start(self, tasks: Tasks, open_lane: Callable[[str], Lane], heartbeat_seconds: float) -> None:
        for share in self.plan.shares if self._sources else ():
            own = self.reduction if share.peer == self._me else None
            lane = OwnLane(own, self._me) if own else open_lane(share.peer)
            ranges = share_ranges(self.plan, share)
            route = _Route(share.peer, lane, ranges, FlowMeter(share.peer, len(ranges), is_upload=False))
            self._routes.append(route)
            tasks.spawn(self._guard(route, self._upload(route)))
            tasks.spawn(self._guard(route, self._download(route)))
        tasks.spawn(self._watch(tasks, heartbeat_seconds))

    def close(self) -> list[Encoded]:
        """Ends every stream and task, reads no source again, and returns the mean if all of it is staged."""
        mean = list(self._staged.chunks()) if self._staged and self._is_whole() else []
        self._over.set()
        routes, self._routes, self._sources, self._staged = self._routes, [], {}, None
        for route in routes:
            route.lane.close()
            route.advanced.notify()
        if self.reduction:
            self.reduction.close()
        return mean

    @property
    def bytes_sent(self) -> int:
        return self._uploaded_bytes + (self.reduction.bytes_sent if self.reduction else 0)

    def flows(self) -> list[pb.Flow]:
        uploads = self.reduction.meters.values() if self.reduction else ()
        means = [route.meter for route in self._routes if route.reducer != self._me]
        return [meter.flow() for meter in (*uploads, *means)]

    async def _upload(self, route: _Route) -> None:
        window = self._window(route)
        for index, (start, stop) in enumerate(route.ranges if self._parts else ()):
            while index >= route.received + window and not self._over.is_set():
                await route.advanced.wait()
            for part in self._parts:
                if self._over.is_set():
                    return
                chunk = self._encode(part, start, stop)
                await route.lane.send(chunk)
                if route.reducer != self._me:
                    self._uploaded_bytes += chunk.size_bytes
        await route.lane.finish_sending()

    def _window(self, route: _Route) -> int:
        """In ranges."""
        vector_bytes = encoded_size(length_of(self.plan.shares), self.plan.result_dtype)
        window_bytes = min(max(vector_bytes / _WINDOWS_A_VECTOR, _SMALLEST_WINDOW_BYTES), _LARGEST_WINDOW_BYTES)
        return max(round(len(route.ranges) * window_bytes / vector_bytes), _SMALLEST_WINDOW_RANGES)

    def _encode(self, part: Part, start: int, stop: int) -> Encoded:
        first, *rest = own = part.contributions
        is_exact = start >= self._exact_from
        dtype = pb.DTYPE_FLOAT32 if is_exact else part.dtype
        if not rest:
            return self._sources[first.trainer].encode(start, stop, dtype)
        weight = sum(contribution.weight for contribution in own)
        chunks = (
            self._sources[c.trainer].encode(start, stop, pb.DTYPE_FLOAT32 if is_exact else c.wire_dtype) for c in own
        )
        return encode(weighted_sum([c.weight / weight for c in own], chunks), dtype, start)

    async def _download(self, route: _Route) -> None:
        for expected in route.ranges:
            route.meter.start_waiting()
            chunk, ready_seconds = await route.lane.receive()
            if self._staged is None:
                return
            route.meter.arrived(ready_seconds)
            require_range(chunk, expected)
            if route.reducer != self._me:  # else it lies there already
                self._staged.put(chunk)
            route.received, route.still_looks = route.received + 1, 0
            route.advanced.notify()
        if self._is_whole():
            self._observer.staged(self)

    def _is_whole(self) -> bool:
        return bool(self._sources) and all(route.received == len(route.ranges) for route in self._routes)

    async def _watch(self, tasks: Tasks, heartbeat_seconds: float) -> None:
        """Slow is not dead, so there is no transfer timeout. A lane that stands still is probed instead."""
        if self._sources and not self.plan.shares:
            self._observer.staged(self)  # the tensors are all empty
        while True:
            await wait_briefly(self._over, heartbeat_seconds / 2)
            if self._over.is_set():
                return
            self._observer.measured(self)
            for route in self._routes:
                route.still_looks += route.received < len(route.ranges)
                if route.still_looks % _LOOKS_BETWEEN_PROBES == _LOOKS_BEFORE_PROBE:
                    tasks.spawn(self._guard(route, self._probe(route)))

    def _on_bad_upload(self, sender: str, error: Exception) -> None:
        if isinstance(error, ProtocolError):
            self._observer.failed(self, str(error), bad_sender=sender)
        else:
            self._observer.failed(self, f"its share could not be reduced: {error!r}", reducer=self._me)

    def _on_norms(self, norms: list[float]) -> None:
        self._observer.reduced(self, norms)

    async def _probe(self, route: _Route) -> None:
        before = route.received
        try:
            await route.lane.probe()
        except LaneBroken:
            if route.received == before:
                raise

    async def _guard(self, route: _Route, work: Coroutine[Any, Any, None]) -> None:
        """A failure tears nothing down: others would blame this peer for streams that it cut."""
        try:
            await work
        except SendingStopped:
            pass
        except AttemptOver:
            self._observer.failed(self, "a reducer has dropped the attempt")
        except LaneBroken as error:
            self._observer.failed(self, str(error), reducer=route.reducer)
        except UploadRefused as error:
            self._observer.failed(self, str(error), reducer=route.reducer, bad_sender=self._me)
        except ProtocolError as error:
            self._observer.failed(self, str(error), bad_reducer=route.reducer)
        except (RuntimeError, MemoryError) as error:  # how torch reports a device's trouble
            logger.debug("A chunk could not be converted", exc_info=True)
            self._observer.unreadable(self, str(error))
