"""Committed steps on their way to the disk. No round waits for that: a keeper whose queue is full sits steps out."""

from collections import deque

from averager.compression.chunks import Mean
from averager.replica.steps import CommittedStep
from averager.wire import pb
from averager.wire.history import history_after
from averager.wire.phases import is_last

_QUEUE_BYTES = 64 * 2**20  # one step may wait behind another, whatever their size
_MOST_QUEUED = 1024


class Intake:
    def __init__(self) -> None:
        self.queue: deque[CommittedStep] = deque()  # a step stays until the store has it
        self._earlier_phase: Mean | None = None

    @property
    def is_full(self) -> bool:
        queue = self.queue
        return len(queue) >= _MOST_QUEUED or (len(queue) > 1 and sum(step.size_bytes for step in queue) > _QUEUE_BYTES)

    def receive(self, mean: Mean) -> None:
        plan, earlier = mean.plan, self._earlier_phase
        if not is_last(plan.phase):
            self._earlier_phase = mean
        elif not plan.basis:
            self.queue.append(CommittedStep(plan, [mean.chunks]))
        elif earlier and earlier.plan.attempt == plan.basis:
            self.queue.append(CommittedStep(plan, [earlier.chunks, mean.chunks]))

    def history_from(self, saved: pb.History) -> pb.History:
        """The one that the store will have once the queue is empty."""
        for step in self.queue:
            if step.plan.step.history.id == saved.id and step.plan.step.history.era >= saved.era:
                saved = history_after(step.plan, saved)
        return saved
