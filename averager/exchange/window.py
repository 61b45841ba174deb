"""How far a peer's uploads may run ahead of their means, over all its lanes.

With too little the link idles for part of each round trip. With too much the uploads fill its queue, and delay the
means to the end, when too few streams are left to fill it.
"""

import math
from collections.abc import Mapping
from typing import Any

from averager import limits
from averager.exchange.meter import FlowMeter
from averager.wire import pb
from averager.wire.formats import encoded_size
from averager.wire.vector import length_of

_WINDOWS_A_VECTOR = 8
_UNMEASURED_BYTES = 2 * 2**20
_LARGEST_BYTES = 8 * 2**20  # it fills 600 Mbit/s at a round trip of 100 ms
_SMALLEST_RANGES = 3
_ROUND_TRIPS = 2  # so a window that was too small doubles
_ROUND_TRIP_GROWTH = 1.1  # from one exchange to the next. Most longer ones are due to queues.


class Windows:
    def __init__(self) -> None:
        self._needed_bytes: dict[tuple[str, str, int], float] = {}  # by run, key and phase
        self._round_trips: dict[str, float] = {}  # by reducer

    def ranges_ahead(self, plan: pb.Plan, ranges: int) -> int:
        """For a lane with so many. Only under a forecast are the peers sure to be those of the last exchange."""
        needed = self._needed_bytes.get((plan.run, plan.key, plan.phase), math.inf) if plan.is_forecast else math.inf
        window_bytes = min(max(_size_of(plan) / _WINDOWS_A_VECTOR, min(needed, _UNMEASURED_BYTES)), _LARGEST_BYTES)
        return max(round(ranges * window_bytes / _size_of(plan)), _SMALLEST_RANGES)

    def learn(self, plan: pb.Plan, means: Mapping[str, FlowMeter]) -> None:
        """From how a whole mean has arrived from the other reducers."""
        for reducer, meter in means.items():
            longest = _ROUND_TRIP_GROWTH * (self._round_trips.pop(reducer, 0.0) or math.inf)
            self._round_trips[reducer] = min(meter.round_trip_seconds, longest)
        self._needed_bytes.pop(name := (plan.run, plan.key, plan.phase), None)
        if means and (seconds := max(m.last_at for m in means.values()) - min(m.first_at for m in means.values())):
            round_trip = max(self._round_trips[reducer] for reducer in means)
            self._needed_bytes[name] = _ROUND_TRIPS * round_trip * _size_of(plan) / seconds
        _keep_latest(self._needed_bytes, limits.FORECASTS)
        _keep_latest(self._round_trips, limits.PEERS)


def _keep_latest(items: dict[Any, float], count: int) -> None:
    while len(items) > count:
        del items[next(iter(items))]


def _size_of(plan: pb.Plan) -> int:
    return encoded_size(length_of(plan.shares), plan.result_dtype)
