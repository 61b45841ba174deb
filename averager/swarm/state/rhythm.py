"""When a run last moved, and how often it usually does."""

from collections import deque

from averager.swarm.state.clock import Clock

_SHORTEST_STALL_SECONDS = 10.0
_USUAL_GAPS_A_STALL = 3


class Rhythm:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last_at: float | None = None
        self._gaps: deque[float] = deque(maxlen=16)

    @property
    def idle_seconds(self) -> float | None:
        return None if self._last_at is None else self._clock.now - self._last_at

    @property
    def usual_seconds(self) -> float:
        """The second longest of the recent gaps, so that one pause does not count. 0 if none is known."""
        return min(sorted(self._gaps)[-2:], default=0.0)

    def is_too_long(self, seconds: float) -> bool:
        return bool(self._gaps) and seconds > max(_USUAL_GAPS_A_STALL * self.usual_seconds, _SHORTEST_STALL_SECONDS)

    def beat(self) -> None:
        if (gap := self.idle_seconds) is not None:
            self._gaps.append(gap)
        self._last_at = self._clock.now

    def adopt(self, idle_seconds: float, usual_seconds: float) -> None:
        """As another peer has measured them."""
        self._last_at = self._clock.now - idle_seconds
        if usual_seconds and not self._gaps:
            self._gaps.append(usual_seconds)
