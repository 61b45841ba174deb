"""How long a trainer's own loop has waited for the swarm."""

import threading
import time


class Waits:
    """Time counts while any thread is inside a `with` block of it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth, self._since, self._ended_seconds = 0, 0.0, 0.0

    @property
    def total_seconds(self) -> float:
        with self._lock:
            return self._ended_seconds + (time.monotonic() - self._since if self._depth else 0.0)

    def __enter__(self) -> None:
        with self._lock:
            self._depth, self._since = self._depth + 1, self._since if self._depth else time.monotonic()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._ended_seconds += time.monotonic() - self._since
