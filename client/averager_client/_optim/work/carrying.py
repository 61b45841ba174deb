"""Work that a step takes only a part of, because training has gone on meanwhile or the step is for one fragment.

`samples`, `used` and `metrics` are of what has not been offered. An offer stays apart until a step holds it, or until
the next offer.
"""

import abc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from averager.compression.compressors.base import Named, Payload
from averager.replica.fragments import fragment_at
from averager.wire import pb
from averager_client._optim.work.base import Work


class Sent(NamedTuple):
    samples: int
    used: set[str]
    buffers: Named
    metrics: Sequence[pb.Metric]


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
            self._rejoin(sent)
        return super().contribution()

    def set_aside(self) -> None:
        names = fragment_at(self.replica.history.step, self.pending, self.fragments).keys()
        buffers = {name: buffer.clone() for name, buffer in self.replica.buffers.own_work().items()}
        self._sent = Sent(self.samples, self.used & names, buffers, self.metrics)
        self.samples, self.used, self.metrics = 0, self.used - names, ()

    @contextmanager
    def making_way(self, *, is_own: bool) -> Iterator[None]:
        missed = 0 if is_own else self._missed + 1
        may_be_counted = self.is_loaded and not (is_own and self._sent)
        if may_be_counted or missed > self.fragments or not (is_own or self._held_names):
            with super().making_way(is_own=False):
                yield
            return
        sent, buffers = self._sent, self.replica.buffers
        is_counted = bool(is_own and sent and sent.samples)
        if not is_own:
            buffers.roll_back()  # its running statistics have moved the same way as the step's, and would overshoot
        try:
            with buffers.carrying_over(sent.buffers if sent and is_own else {}), self._carrying(is_counted):
                yield
        except Exception:
            self.forget()  # `pending` may be overwritten, so nothing tells what the step holds of it
            raise
        self._sent, self._missed, self.is_loaded = None, missed, False
        self._offered_samples, self._offered_sketch = 0, ()
        if sent and not is_counted and self.steps_locally:  # a gradient would be two steps stale by now
            self._rejoin(sent)

    def undo_poison(self) -> None:
        self.replica.buffers.roll_back_poisoned(self._sent.buffers if self._sent else {})

    def forget(self) -> None:
        self._sent, self._missed = None, 0
        super().forget()

    @property
    def _held_names(self) -> set[str]:
        return self.used | (self._sent.used if self._sent else set())

    @property
    def _held_metrics(self) -> Sequence[pb.Metric]:
        return [*self.metrics, *(self._sent.metrics if self._sent else ())]

    def _rejoin(self, sent: Sent) -> None:
        self._take_back(sent)
        self.add_metrics(sent.metrics)

    @abc.abstractmethod
    def _take_back(self, sent: Sent) -> None:
        """Joins an offer that no step holds to the work that has come after it."""

    @abc.abstractmethod
    def _carrying(self, is_counted: bool) -> AbstractContextManager[None]:
        """Around a step, for all but the buffers. `pending` holds the last offer until the block begins."""
