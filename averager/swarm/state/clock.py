"""A node's time and its one timer. Only time spent awake counts, so its own stall is never blamed on another peer."""

import math

from averager.wire.greetings import HEARTBEATS_PER_SILENCE


class Clock:
    def __init__(self, silence_seconds: float, system_time: float) -> None:
        self.now = 0.0
        self.silence_seconds = silence_seconds  # the leader's, once there is one
        self.trusted_silence_seconds = silence_seconds  # the same, but never a volunteer's
        self._system_time = system_time
        self._woke_at = -math.inf
        self._wake_at = math.inf

    @property
    def heartbeat_seconds(self) -> float:
        return self.silence_seconds / HEARTBEATS_PER_SILENCE

    @property
    def has_just_woken(self) -> bool:
        """Whether it has lately stalled for so long that the other peers may have given up on it."""
        return self.now <= self._woke_at + self.silence_seconds

    @property
    def deadline(self) -> float:
        """The system time at which the node wants its next update."""
        return self._system_time + self._wake_at - self.now

    def advance(self, system_time: float) -> float:
        """Returns the system time that has passed. The node wakes at every heartbeat, so much more is a stall."""
        gap, self._system_time = system_time - self._system_time, system_time
        self.now += min(gap, 2 * self.heartbeat_seconds)
        if gap > self.silence_seconds - self.heartbeat_seconds:  # its last message may be a heartbeat older
            self._woke_at = self.now
        return gap

    def wake_in(self, seconds: float) -> None:
        self._wake_at = self.now + seconds

    def reached(self, moment: float) -> bool:
        """Whether a moment has come. If not, the timer is set to wake the node by then."""
        if self.now < moment:
            self._wake_at = min(self._wake_at, moment)
        return self.now >= moment

    def adopt_silence(self, seconds: float, *, is_trusted: bool) -> None:
        self.silence_seconds = seconds
        if is_trusted:
            self.trusted_silence_seconds = seconds
