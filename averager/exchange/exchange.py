"""One attempt at one peer: every share goes out and comes back at once, and the mean is staged still encoded.

- It reports STAGED only once it holds every chunk of the mean.
- A failure is reported, and closes no lane. Only `close` does that, after the verdict.
- After `close` it reads no source.
"""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from averager.compression.chunks import Encoded, encode_mean
from averager.compression.staging import Budget, EncodedVector
from averager.compression.vectors import Source, read_chunk
from averager.errors import ProtocolError
from averager.exchange.lanes import Lane, LaneBroken, OwnLane, SendingStopped, UploadRefused
from averager.exchange.meter import FlowMeter
from averager.exchange.parts import Part, exact_from, parts_of, share_ranges, weighted_sum
from averager.exchange.reducer import AttemptOver, Reducer, Reporter, require_range
from averager.exchange.window import Windows
from averager.tasks import Signal, Spawn, wait_briefly
from averager.wire import pb
from averager.wire.vector import dtype_at, length_of

# Lanes are checked twice a heartbeat. A ping costs a TLS handshake, on links that may well be full already.
_CHECKS_BEFORE_PING = 4
_CHECKS_BETWEEN_PINGS = 12


@dataclass(slots=True)
class _Route:
    reducer: str
    lane: Lane
    ranges: list[tuple[int, int]]
    meter: FlowMeter
    ranges_ahead: int  # of the mean, that the upload may be
    received: int = 0
    advanced: Signal = field(default_factory=Signal)
    idle_checks: int = 0  # since the last chunk arrived


class Exchange:
    def __init__(self, plan: pb.Plan, me: str, sources: Mapping[str, Source], budget: Budget, report: Reporter) -> None:
        """`sources` holds the vector of each of this peer's trainers in the plan."""
        self.plan = plan
        self._me = me
        self._report = report
        self._sources = dict(sources)
        self._receives = any(contribution.peer == me for contribution in plan.contributions)
        self._parts = [part for part in parts_of(plan) if part.peer == me]
        self._weights = [c.weight for c in plan.contributions if c.peer == me and not c.is_keeper]
        self._exact_from = exact_from(plan)
        self._routes: list[_Route] = []
        self._uploaded_bytes = 0
        self._over = asyncio.Event()
        share = next((share for share in plan.shares if share.peer == me), None)
        start, stop = (share.start, share.stop) if share and not self._receives else (0, length_of(plan.shares))
        staged = EncodedVector(start, stop, plan.result_dtype, self._exact_from, budget)
        self._staged: EncodedVector | None = staged
        self.reducer = share and Reducer(plan, share, staged, report)

    def start(self, spawn: Spawn, open_lane: Callable[[str], Lane], windows: Windows, heartbeat_seconds: float) -> None:
        """Its tasks report each failure that another attempt could avoid. They raise the rest, for `spawn`'s owner."""
        for share in self.plan.shares if self._receives else ():
            lane = OwnLane(self.reducer) if self.reducer and share.peer == self._me else open_lane(share.peer)
            ranges = share_ranges(self.plan, share)
            meter = FlowMeter(share.peer, len(ranges), is_upload=False)
            route = _Route(share.peer, lane, ranges, meter, windows.ranges_ahead(self.plan, len(ranges)))
            self._routes.append(route)
            spawn(self._guard(route, self._upload(route)))
            spawn(self._guard(route, self._download(route, windows)))
        spawn(self._watch(spawn, heartbeat_seconds))

    def mean(self) -> list[Encoded]:
        """Empty unless all of it is staged."""
        return self._staged.chunks() if self._staged and self._is_whole() else []

    def close(self) -> None:
        """Ends every stream and task, and reads no source again."""
        self._over.set()
        routes, self._routes, self._sources, self._staged = self._routes, [], {}, None
        for route in routes:
            route.lane.close()
            route.advanced.notify()
        if self.reducer:
            self.reducer.close()

    @property
    def bytes_sent(self) -> int:
        return self._uploaded_bytes + (self.reducer.bytes_sent if self.reducer else 0)

    def _flows(self) -> list[pb.Flow]:
        uploads = self.reducer.meters.values() if self.reducer else ()
        return [meter.flow() for meter in (*uploads, *self._remote_meters().values())]

    def _remote_meters(self) -> dict[str, FlowMeter]:
        return {route.reducer: route.meter for route in self._routes if route.reducer != self._me}

    async def _upload(self, route: _Route) -> None:
        await route.lane.open(self._weights)
        for index, (start, stop) in enumerate(route.ranges if self._parts else ()):
            while index >= route.received + route.ranges_ahead and not self._over.is_set():
                await route.advanced.wait()
            for part in self._parts:
                if self._over.is_set():
                    return
                chunk = self._encode(part, start, stop)
                await route.lane.send(chunk)
                if route.reducer != self._me:
                    self._uploaded_bytes += chunk.size_bytes

    def _encode(self, part: Part, start: int, stop: int) -> Encoded:
        own, exact_from, sources = part.contributions, self._exact_from, self._sources
        chunks = (read_chunk(sources[c.trainer], start, stop, dtype_at(start, exact_from, c.wire_dtype)) for c in own)
        if len(own) == 1:
            return next(chunks)
        weight = sum(contribution.weight for contribution in own)
        mean = weighted_sum([contribution.weight / weight for contribution in own], chunks)
        return encode_mean(mean, dtype_at(start, exact_from, part.dtype), start)

    async def _download(self, route: _Route, windows: Windows) -> None:
        for expected in route.ranges:
            route.meter.start_waiting()
            chunk, ready_seconds = await route.lane.receive()
            if self._staged is None:
                return
            route.meter.arrived(ready_seconds)
            require_range(chunk, expected)
            if route.reducer != self._me:  # its own share is staged already
                self._staged.put(chunk)
            route.received, route.idle_checks = route.received + 1, 0
            route.advanced.notify()
        if self._is_whole():
            windows.learn(self.plan, self._remote_meters())
            self._report(pb.Progress(stage=pb.STAGE_STAGED, flows=self._flows()))

    def _is_whole(self) -> bool:
        return (
            self._receives
            and not self._over.is_set()
            and all(route.received == len(route.ranges) for route in self._routes)
        )

    async def _watch(self, spawn: Spawn, heartbeat_seconds: float) -> None:
        """A slow link is not a broken one, so there is no timeout. The reducer of an idle lane is greeted instead."""
        if self._receives and not self.plan.shares:
            self._report(pb.Progress(stage=pb.STAGE_STAGED))  # the tensors are all empty
        while True:
            await wait_briefly(self._over, heartbeat_seconds / 2)
            if self._over.is_set():
                return
            self._report(pb.Progress(flows=self._flows()))
            for route in self._routes:
                route.idle_checks += route.received < len(route.ranges)
                if route.idle_checks % _CHECKS_BETWEEN_PINGS == _CHECKS_BEFORE_PING:
                    spawn(self._guard(route, self._ping(route)))

    async def _ping(self, route: _Route) -> None:
        before = route.received
        try:
            await route.lane.ping()
        except LaneBroken:
            if route.received == before:
                raise

    async def _guard(self, route: _Route, work: Coroutine[Any, Any, None]) -> None:
        """A failure closes no lane before the verdict, since others would blame this peer for each that it cut."""
        failed = functools.partial(pb.Progress, stage=pb.STAGE_FAILED)
        try:
            with suppress(SendingStopped):
                await work
        except AttemptOver:
            self._report(failed(reason="a reducer has dropped the attempt"))
        except LaneBroken as error:
            self._report(failed(reason=str(error), reducer=route.reducer))
        except UploadRefused as error:
            self._report(failed(reason=str(error), reducer=route.reducer, bad_sender=self._me))
        except ProtocolError as error:
            self._report(failed(reason=str(error), bad_reducer=route.reducer))
