"""What a store's files add up to.

A history is *held* if it has a snapshot, or a step from one that is held. The furthest of those is the head.
"""

import functools
from collections.abc import Iterable

from averager.store.records import Record
from averager.wire import pb
from averager.wire.history import rank_of, revised


class Contents:
    """It never changes, so any thread may read it."""

    def __init__(self, records: Iterable[Record] = (), era: int = 0) -> None:
        """The head counts as of `era` at least."""
        self.records = sorted(records, key=_order)
        self.snapshots = [record for record in self.records if not record.parent]
        self.size_bytes = sum(record.size_bytes for record in self.records)
        self._steps = {record.history.id: record for record in self.records if record.parent}
        self._held = {record.history.id: record for record in self.snapshots}
        for step in self._steps.values():
            if step.parent in self._held:
                self._held.setdefault(step.history.id, step)
        last = max(self._held.values(), key=_order, default=None)
        self.chain = self.chain_to(last) if last else []  # the head's
        self.journal = self.chain[1:]  # its steps since its snapshot
        self.journal_bytes = sum(step.size_bytes for step in self.journal)
        self.head = pb.History()
        if last:
            self.head = revised(last.history, origin=last.history.origin, era=max(era, last.history.era))

    @property
    def has_gap(self) -> bool:
        """Whether it has steps beyond the head, and lacks one between."""
        return bool(self.records) and rank_of(self.records[-1].history) > rank_of(self.head)

    def held(self, history_id: bytes) -> Record | None:
        return self._held.get(history_id)

    def chain_to(self, record: Record) -> list[Record]:
        """The last snapshot on the way to a history that is held, and the steps from there."""
        chain = [self._held[record.history.id]]
        while chain[-1].parent:
            chain.append(self._held[chain[-1].parent])
        return chain[::-1]

    def verify_up_to(self, record: Record) -> None:
        """Raises `Damaged` unless all the files that this history needs are sound."""
        for needed in self.chain_to(record):
            needed.verify()

    def steps_after(self, history_id: bytes) -> list[Record] | None:
        """Up to the head. None if they are not all here."""
        steps, current = [], self.head.id
        while current != history_id:
            if current not in self._steps:
                return None
            steps.append(self._steps[current])
            current = steps[-1].parent
        return steps[::-1]

    def held_at(self, step: int) -> Record | None:
        """Where the run has forked, the one on the way to the head, as far as that is known."""
        record = self.chain[-1] if self.chain else None
        while record and record.history.step > step:
            leading = self._steps.get(record.history.id)
            record = self._held.get(leading.parent) if leading else None
        held = (other for other in self._held.values() if other.history.step == step)
        return record if record and record.history.step == step else max(held, key=_order, default=None)

    @functools.cached_property
    def held_steps(self) -> list[range]:
        ranges: list[range] = []
        for step in sorted({record.history.step for record in self._held.values()}):
            start = ranges.pop().start if ranges and ranges[-1].stop == step else step
            ranges.append(range(start, step + 1))
        return ranges


def _order(record: Record) -> tuple[int, int, float]:
    return *rank_of(record.history), record.saved_at
