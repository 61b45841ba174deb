"""A committed step, still encoded. Any replica at the history before it can apply it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from averager.compression.chunks import Encoded
from averager.compression.compressors.base import Means
from averager.errors import ProtocolError
from averager.wire import pb
from averager.wire.checks import check_plan, parse
from averager.wire.step_metadata import StepMetadata, with_metadata_chosen

_EARLIER = "p"  # the released name for the mean of a round's first phase of two

Read = Callable[[Any], memoryview]  # gives the bytes that a leaf of a tree stands for


class CommittedStep:
    def __init__(self, plan: pb.Plan, means: Means) -> None:
        self.plan, self.means = with_metadata_chosen(plan), means

    @functools.cached_property
    def size_bytes(self) -> int:
        return sum(chunk.size_bytes for chunks in self.means for chunk in chunks)

    @property
    def metadata(self) -> StepMetadata:
        return StepMetadata.decode(self.plan.step.note)

    @property
    def lr_scale(self) -> float:
        return self.plan.step.lr_scale or 1.0

    def as_tree(self) -> dict[str, Any]:
        *earlier, last = ([list(chunk) for chunk in mean] for mean in self.means)
        return {"plan": self.plan.SerializeToString(), _EARLIER: earlier[0] if earlier else [], "last": last}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        """Checks a step that comes from elsewhere."""
        step = cls.from_outline(tree, memoryview)
        step.means = list(map(list, step.means))
        return step

    @classmethod
    def from_outline(cls, tree: Mapping[str, Any], read: Read) -> Self:
        """Its chunks take no memory. Each is read and checked whenever it is used."""
        check_plan(plan := parse(pb.Plan, bytes(read(tree["plan"]))))
        phases = [tree[_EARLIER], tree["last"]] if tree[_EARLIER] else [tree["last"]]
        step = cls(plan, [_UnreadChunks(entries, read) for entries in phases])
        StepMetadata.decode(step.plan.step.note)
        return step

    def require_lengths(self, lengths: Sequence[int]) -> None:
        """Takes the length that each phase's vector must have."""
        for spans, length in zip(self._spans, lengths, strict=True):
            if [*(start for start, _ in spans), length] != [0, *(stop for _, stop in spans)]:
                raise ProtocolError("a step's chunks do not cover this model")

    def last_chunks_in(self, first: int, end: float) -> Sequence[Encoded]:
        """Those of the last phase that overlap a range of its vector."""
        inside = [index for index, (start, stop) in enumerate(self._spans[-1]) if stop > first and start < end]
        return self.means[-1][inside[0] : inside[-1] + 1] if inside else []

    @functools.cached_property
    def _spans(self) -> list[list[tuple[int, int]]]:
        return [[(chunk.offset, chunk.stop) for chunk in chunks] for chunks in self.means]


class _UnreadChunks(Sequence[Encoded]):
    def __init__(self, entries: Sequence[Any], read: Read) -> None:
        self._entries, self._read = entries, read

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _UnreadChunks(self._entries[index], self._read)
        offset, dtype, values, scales = self._entries[index]
        return Encoded.checked(offset, dtype, self._read(values).cast("B"), self._read(scales).cast("B"))
