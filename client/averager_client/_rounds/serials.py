"""The serials of a trainer's contributions."""

import threading

from averager import limits


class OfferSerials:
    """Those of a key rise by one, which is what the leader expects and so need not tell every peer."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: dict[str, int] = {}  # by key, the least recently used first
        self._highest = 0

    def next_for(self, key: str) -> int:
        with self._lock:
            serial = self._last[key] = self._last.pop(key, self._highest) + 1
            self._highest = max(self._highest, serial)
            if len(self._last) > limits.OFFERS_A_PEER:
                del self._last[next(iter(self._last))]
            return serial
