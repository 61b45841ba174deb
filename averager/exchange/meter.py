"""How much of a stream's time its link is to blame for."""

import time

from averager.wire import pb


class FlowMeter:
    def __init__(self, sender: str, chunks: int, *, is_upload: bool) -> None:
        self._is_upload = is_upload
        self._sender = sender
        self._chunks = chunks
        self._arrived = 0
        self._seconds = 0.0
        self._opened_at = time.monotonic()
        self._waiting_since: float | None = None

    def start_waiting(self) -> None:
        self._waiting_since = time.monotonic()

    def arrived(self, ready_seconds: float = 0.0) -> None:
        """The wait counts only from when the sender had the chunk ready, by its account."""
        assert self._waiting_since is not None
        # In this order `max` passes over a NaN.
        self._seconds += max(0.0, time.monotonic() - max(self._waiting_since, self._opened_at + ready_seconds))
        self._arrived += 1
        self._waiting_since = None

    def flow(self) -> pb.Flow:
        """An uploader always has its next chunk ready, so that one counts as arriving now at the earliest."""
        arrived, seconds = self._arrived, self._seconds
        if self._is_upload and self._waiting_since is not None:
            arrived, seconds = arrived + 1, seconds + time.monotonic() - self._waiting_since
        return pb.Flow(sender=self._sender, fraction=arrived / self._chunks, seconds=seconds, is_upload=self._is_upload)
