"""Pauses between pieces of work that each go through a whole list, such as a report or a pass of the planner.

Events come at a rate that grows with the list. Were each to cause a pass, the cost would grow with its square.
"""

from averager.swarm.state.clock import Clock

_FREE_LINES = 32  # a small swarm with few keys never pauses
_SECONDS_A_LINE = 1e-4  # several times what a line costs


class Pace:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._next_at = clock.now

    def is_due(self) -> bool:
        """If not, the node is woken when it is."""
        return self._clock.reached(self._next_at)

    def pause_after(self, lines: int) -> None:
        seconds = max(lines - _FREE_LINES, 0) * _SECONDS_A_LINE
        self._next_at = self._clock.now + min(seconds, self._clock.heartbeat_seconds / 2)
