"""The effects that a node has yet to hand out, and its recent failures for status."""

from collections import deque

from averager.swarm.effects import Effect, Log
from averager.swarm.state.clock import Clock

_FAILURES_KEPT = 20


class Outbox:
    def __init__(self, clock: Clock) -> None:
        self.failures: deque[tuple[float, str]] = deque(maxlen=_FAILURES_KEPT)
        self._clock = clock
        self._effects: list[Effect] = []

    def emit(self, *effects: Effect) -> None:
        self._effects += effects

    def log(self, text: str, *, warning: bool = False) -> None:
        self.emit(Log(text, warning))

    def record_failure(self, text: str, *, log: bool = True) -> None:
        self.failures.append((self._clock.now, text))
        if log:
            self.log(text, warning=True)

    def take(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects
