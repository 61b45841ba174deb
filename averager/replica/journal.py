"""The latest steps, still encoded, for others to replay."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from averager.replica.steps import CommittedStep

CAPACITY_BYTES = 64 * 2**20  # the last step is kept whatever its size
_OVERHEAD_BYTES = 16 * 2**10  # charged to each step, which bounds their number too


class Journal:
    """Consecutive steps, up to the replica's history. It needs the same lock as the replica."""

    def __init__(self) -> None:
        self._steps: deque[CommittedStep] = deque()
        self._size_bytes = 0
        self._holds: dict[object, tuple[int, int]] = {}  # the step that each reader needs next, and its allowance
        self.arrived: CommittedStep | None = None  # the next step, until the training loop comes to apply it

    def append(self, step: CommittedStep) -> None:
        self.arrived = None
        self._steps.append(step)
        self._size_bytes += step.size_bytes + _OVERHEAD_BYTES
        while len(self._steps) > 1 and self._size_bytes > self._capacity_for(self._steps[0]):
            self._size_bytes -= self._steps.popleft().size_bytes + _OVERHEAD_BYTES

    def clear(self) -> None:
        self._steps.clear()
        self._size_bytes, self.arrived = 0, None

    def after(self, history_id: bytes) -> list[CommittedStep] | None:
        """The steps since a history. None if no step in the journal starts from it."""
        later: list[CommittedStep] = []
        for step in reversed([*self._steps, self.arrived] if self.arrived else self._steps):
            later.append(step)
            if step.plan.step.history.id == history_id:
                return later[::-1]
        return None

    def hold(self, reader: object, step: int, allowance_bytes: int) -> None:
        """Keeps more than usual from this step on, so that a snapshot is not stale by the time it has arrived."""
        self._holds[reader] = step, allowance_bytes

    @contextmanager
    def reading(self) -> Iterator[object]:
        reader = object()
        try:
            yield reader
        finally:
            self._holds = {other: hold for other, hold in self._holds.copy().items() if other is not reader}

    def _capacity_for(self, oldest: CommittedStep) -> int:
        step = oldest.plan.step.history.step
        return max([CAPACITY_BYTES, *(allowance for first, allowance in self._holds.values() if first <= step)])
