"""The latest steps' outcomes, still encoded, for others to replay."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from averager.compression.chunks import Encoded
from averager.transport.streams import parse
from averager.wire import pb
from averager.wire.checks import check_plan
from averager.wire.step_metadata import read_note
from averager_client._rounds.sequence import Outcome

CAPACITY_BYTES = 64 * 2**20  # the last step is kept whatever its size
_OVERHEAD_BYTES = 16 * 2**10  # charged to each step, which bounds their number too


class Journal:
    """Consecutive steps, up to the replica's history. Use it only while holding the replica's lock."""

    def __init__(self) -> None:
        self._steps: deque[Outcome] = deque()
        self._size_bytes = 0
        self._holds: dict[object, tuple[int, int]] = {}  # the step that each reader needs next, and its allowance

    def append(self, outcome: Outcome) -> None:
        self._steps.append(outcome)
        self._size_bytes += _size(outcome)
        while len(self._steps) > 1 and self._size_bytes > self._capacity_for(self._steps[0]):
            self._size_bytes -= _size(self._steps.popleft())

    def clear(self) -> None:
        self._steps.clear()
        self._size_bytes = 0

    def after(self, history_id: bytes) -> list[Outcome] | None:
        """The steps since a history. None if that is not one of those that the journal's steps start from."""
        later: list[Outcome] = []
        for outcome in reversed(self._steps):
            later.append(outcome)
            if outcome.plan.step.history.id == history_id:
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

    def _capacity_for(self, oldest: Outcome) -> int:
        step = oldest.plan.step.history.step
        return max([CAPACITY_BYTES, *(allowance for first, allowance in self._holds.values() if first <= step)])


def payload_bytes(outcome: Outcome) -> int:
    return sum(chunk.size_bytes for chunk in (*outcome.p_chunks, *outcome.chunks))


def outcome_to_tree(outcome: Outcome) -> dict[str, Any]:
    def listed(chunks: Collection[Encoded]) -> list[list[Any]]:
        return [[chunk.offset, chunk.dtype, bytes(chunk.values), bytes(chunk.scales)] for chunk in chunks]

    return {"plan": outcome.plan.SerializeToString(), "p": listed(outcome.p_chunks), "last": listed(outcome.chunks)}


def outcome_from_tree(tree: Mapping[str, Any]) -> Outcome:
    def checked(chunks: list[list[Any]]) -> list[Encoded]:
        return [
            Encoded.checked(offset, dtype, memoryview(values).cast("B"), memoryview(scales).cast("B"))
            for offset, dtype, values, scales in chunks
        ]

    check_plan(plan := parse(pb.Plan, bytes(memoryview(tree["plan"]))))
    read_note(plan.step.note)
    return Outcome(plan, checked(tree["p"]), checked(tree["last"]))


def _size(outcome: Outcome) -> int:
    return payload_bytes(outcome) + _OVERHEAD_BYTES
