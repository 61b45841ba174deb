"""Whether rounds should wait for a trainer."""

import threading

from averager_client._link.link import PeerLink


class Pauses:
    """A pause begins once a step in flight has ended. Sooner, it could overtake the step's offer."""

    def __init__(self, link: PeerLink | None) -> None:
        """Only the first of several ranks has a link."""
        self._link, self._lock = link, threading.Lock()
        self._blocks = self._flights = 0

    def count(self, *, blocks: int = 0, flights: int = 0) -> None:
        with self._lock:
            self._blocks, self._flights = self._blocks + blocks, self._flights + flights
            if self._link and not self._link.is_closed and (blocks or self._blocks):
                self._link.pause(self._blocks > 0 and not self._flights)
