"""Work that a step takes only a part of, because training has gone on meanwhile or the step is for one fragment.

`samples` and `used` count what has not been offered. An offer stays apart until a step holds it, or the next offer.
"""

import abc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from averager.compression.compressors.base import Named, Payload
from averager.replica.fragments import fragment_at
from averager_client._optim.work.base import Work


class Sent(NamedTuple):
    samples: int
    used: set[str]
    buffers: Named


class Carrying(Work):
    is_carried_over = True
    _sent: Sent | None = None
    _missed = 0  # steps in a row. After one more than there are fragments, the work is stale.

    @property
    def held_samples(self) -> int:
        return self.samples + (self._sent.samples if self._sent else 0)

    def contribution(self) -> Payload:
        if self._sent:
            sent, self._sent = self._sent, None
            self._take_back(sent)
        return super().contribution()

    def set_aside(self) -> None:
        names = fragment_at(self.replica.history.step, self.pending, self.fragments).keys()
        buffers = {name: buffer.clone() for name, buffer in self.replica.buffers.own_work().items()}
        self._sent, self.samples, self.used = Sent(self.samples, self.used & names, buffers), 0, self.used - names

    @contextmanager
    def making_way(self, *, is_own: bool) -> Iterator[None]:
        sent, missed = self._sent, 0 if is_own else self._missed + 1
        if not is_own and (self.is_loaded or missed > self.fragments or not self._held_names):
            with super().making_way(is_own=False):
                yield
            return
        counted = sent if sent and sent.samples and is_own else None
        samples, self.samples = self.samples, counted.samples if counted else 0  # as `apply` must see them
        self._sent, self._missed = None, self.fragments  # if this fails halfway, the next step drops the work
        if not is_own:
            self._offered_sketch = ()
        with self.replica.buffers.carrying_over(counted.buffers if counted else {}), self._carrying(bool(counted)):
            yield
        self.samples, self._missed, self.is_loaded = samples, missed, False
        if sent and not counted and self.steps_locally:  # a gradient would be two steps stale by now
            self._take_back(sent)

    def forget(self) -> None:
        self._sent, self._missed = None, 0
        super().forget()

    @property
    def _held_names(self) -> set[str]:
        return self.used | (self._sent.used if self._sent else set())

    @abc.abstractmethod
    def _take_back(self, sent: Sent) -> None:
        """Joins an offer that no step holds to the work that has come after it."""

    @abc.abstractmethod
    def _carrying(self, is_counted: bool) -> AbstractContextManager[None]:
        """Around a step, for all but the buffers. `pending` holds the last offer until the block begins."""
