"""Timers for waits that end after a while, such as for a trainer that has stalled."""

from averager.swarm.state import Clock


class Countdowns:
    """Each runs for as long as every update asks about it. One that has run out starts anew."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._earlier: dict[str, float] = {}  # when each started, of those that the last update asked about
        self._running: dict[str, float] = {}

    def begin_update(self) -> None:
        self._earlier, self._running = self._running, {}

    def has_run_out(self, name: str, seconds: float) -> bool:
        started_at = self._earlier.get(name, self._clock.now)
        if self._clock.reached(started_at + seconds):
            return True
        self._running[name] = started_at
        return False
