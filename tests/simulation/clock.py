"""Simulated time."""

import heapq
import itertools


class Clock:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order = itertools.count()  # events of one moment run in the order of asking

    def at(self, moment, action, *arguments):
        heapq.heappush(self._events, (moment, next(self._order), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def run_until(self, condition, seconds):
        """Returns whether the condition came true in time."""
        end, events = self.now + seconds, self._events
        while not condition():
            if not events or events[0][0] > end:
                self.now = end
                return False
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        return True
