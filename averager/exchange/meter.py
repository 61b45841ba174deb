"""Measures the time that a lane spends waiting for its link, as opposed to for other peers."""

import math
import time

from averager.wire import pb


class FlowMeter:
    def __init__(self, sender: str, chunks: int, *, is_upload: bool) -> None:
        self._sender, self._chunks, self._is_upload = sender, chunks, is_upload
        self._arrived = 0
        self._seconds = 0.0
        self._opened_at = time.monotonic()
        self._waiting_since: float | None = None
        self.first_at, self.last_at = math.inf, 0.0  # of its arrivals
        self.round_trip_seconds = math.inf  # at most. The reducer counts `ready_seconds` from when the lane reached it.

    def start_waiting(self) -> None:
        self._waiting_since = time.monotonic()

    def arrived(self, ready_seconds: float = 0.0) -> None:
        """The wait counts only from when the sender had the chunk ready, as the sender reports it."""
        assert self._waiting_since is not None
        now, ready_at = time.monotonic(), self._opened_at + ready_seconds
        # With their arguments in this order, `max` and `min` ignore a NaN from the sender.
        self._seconds += max(0.0, now - max(self._waiting_since, ready_at))
        self.round_trip_seconds = max(0.0, min(self.round_trip_seconds, now - ready_at))
        self.first_at, self.last_at = min(self.first_at, now), now
        self._arrived += 1
        self._waiting_since = None

    def flow(self) -> pb.Flow:
        """An upload's next chunk is always ready, so a wait in progress counts as if that chunk arrived now."""
        arrived, seconds = self._arrived, self._seconds
        if self._is_upload and self._waiting_since is not None:
            arrived, seconds = arrived + 1, seconds + time.monotonic() - self._waiting_since
        return pb.Flow(sender=self._sender, fraction=arrived / self._chunks, seconds=seconds, is_upload=self._is_upload)
