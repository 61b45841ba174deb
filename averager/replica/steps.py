"""A committed step, still encoded. Any replica at the history before it can apply it."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from averager.compression.chunks import Encoded
from averager.compression.compressors.base import Means
from averager.errors import ProtocolError
from averager.wire import pb
from averager.wire.checks import check_plan, parse
from averager.wire.step_metadata import StepMetadata, with_metadata_chosen

_EARLIER = "p"  # the released name for the mean of a round's first phase of two


class CommittedStep:
    def __init__(self, plan: pb.Plan, means: Means) -> None:
        self.plan, self.means = with_metadata_chosen(plan), means
        self.size_bytes = sum(chunk.size_bytes for chunks in means for chunk in chunks)

    @property
    def metadata(self) -> StepMetadata:
        return StepMetadata.decode(self.plan.step.note)

    def as_tree(self) -> dict[str, Any]:
        *earlier, last = ([list(chunk) for chunk in mean] for mean in self.means)
        return {"plan": self.plan.SerializeToString(), _EARLIER: earlier[0] if earlier else [], "last": last}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        """Checks a step that comes from elsewhere."""
        check_plan(plan := parse(pb.Plan, bytes(memoryview(tree["plan"]))))
        phases = [tree[_EARLIER], tree["last"]] if tree[_EARLIER] else [tree["last"]]
        step = cls(plan, [[_checked_chunk(*chunk) for chunk in chunks] for chunks in phases])
        StepMetadata.decode(step.plan.step.note)
        return step

    def require_lengths(self, lengths: Sequence[int]) -> None:
        """Takes the length that each phase's vector must have."""
        starts = [
            [*(chunk.offset for chunk in chunks), length] for chunks, length in zip(self.means, lengths, strict=True)
        ]
        if starts != [[0, *(chunk.stop for chunk in chunks)] for chunks in self.means]:
            raise ProtocolError("a step's chunks do not cover this model")


def _checked_chunk(offset: int, dtype: pb.WireDtype, values: bytearray, scales: bytearray) -> Encoded:
    return Encoded.checked(offset, dtype, memoryview(values).cast("B"), memoryview(scales).cast("B"))
