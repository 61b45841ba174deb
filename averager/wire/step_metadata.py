"""A step's metadata: the hyper-parameters that all apply, and now and then sketches of the weights.

It travels as compressed JSON. The leader relays the trainers' versions, and each trainer makes the same choice.
"""

import copy
import json
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from averager import limits
from averager.errors import ProtocolError
from averager.wire import pb

DRIFT = 1e-5  # of the weights' norm: about a hundred roundings
LARGEST_DRIFT = 1e-2  # that rounding may build up to: a few times what casting the weights to bf16 loses
_SKETCH_OF_NOTHING = [0.0] * 5
_LONGEST_JSON = 4 * 2**20


class StepMetadata(NamedTuple):
    settings: dict[str, Any]
    counters: dict[str, int]  # the model's single integers
    sketch: Sequence[float] = ()  # of the trainable weights
    frozen: Sequence[float] = ()  # a sketch of the others
    group_digests: Sequence[str] = ()  # of the names in each parameter group, if the settings are by group
    step_effects: Sequence[float] | None = None  # a sketch of the buffers that a hook changed in the last step

    def encode(self) -> bytes:
        fields = {key: value for key, value in self._asdict().items() if value != self._field_defaults.get(key)}
        return zlib.compress(json.dumps(fields).encode())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            match fields := json.loads(zlib.decompressobj().decompress(data, _LONGEST_JSON)):
                case {"settings": dict(), "counters": dict()}:
                    return cls(**{name: fields[name] for name in cls._fields if name in fields})
        except (zlib.error, ValueError, RecursionError) as error:
            raise ProtocolError(f"A step's hyper-parameters cannot be read: {error}.") from None
        raise ProtocolError("A step's hyper-parameters are missing.")


def with_metadata_chosen(plan: pb.Plan) -> pb.Plan:
    """A plan that has one trainer's metadata in place of any proposals."""
    if not plan.step.proposals:
        return plan
    chosen = copy.copy(plan)
    chosen.step.note = _choose(plan.step.proposals, compare_settings=plan.reduction != pb.REDUCTION_MEAN)
    chosen.step.ClearField("proposals")
    return chosen


def distance(one: Sequence[float], other: Sequence[float]) -> float:
    """Estimates the norm of the difference between two sketched sets of weights, relative to their own."""
    gap = math.dist(one[1:], other[1:]) / math.sqrt(len(one) - 1)
    return gap and gap / max(one[0], other[0], 1e-30)


def holds_nan(tree: Any) -> bool:
    if isinstance(tree, dict | list | tuple):
        return any(map(holds_nan, tree.values() if isinstance(tree, dict) else tree))
    differs = tree != tree  # of a tensor, value by value
    return bool(differs if isinstance(differs, bool) else differs.any())


def _choose(proposals: Sequence[pb.Proposal], *, compare_settings: bool) -> bytes:
    """The first that is valid and that a majority agrees with, so that one trainer's NaN or drift cannot spread."""
    valid = [(proposal, metadata) for proposal in proposals if (metadata := _if_valid(proposal.metadata))]
    for gap in DRIFT, LARGEST_DRIFT:  # where each machine rounds in its own way, no majority is close
        for proposal, metadata in valid[: limits.PROPOSALS]:  # so that the time grows with n, not n²
            agreeing = sum(other.votes for other, theirs in valid if _agree(metadata, theirs, gap, compare_settings))
            if 2 * agreeing > sum(other.votes for other, _ in valid):
                return proposal.metadata
    return (valid[0][0] if valid else proposals[0]).metadata


def _if_valid(data: bytes) -> StepMetadata | None:
    try:
        metadata = StepMetadata.decode(data)
        settings = metadata.settings
        rates = [group.get("lr") or 0.0 for group in settings.get("groups", [settings])]
        if metadata.sketch != ():
            distance(metadata.sketch, metadata.frozen)  # raises if they are malformed
        if metadata.step_effects is not None:
            distance(metadata.step_effects, _SKETCH_OF_NOTHING)
        if not all(isinstance(digest, str) for digest in metadata.group_digests):
            return None
        return metadata if settings and math.isfinite(sum(rates)) and not holds_nan(settings) else None
    except (ProtocolError, RecursionError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return None


def _agree(one: StepMetadata, other: StepMetadata, gap: float, compare_settings: bool) -> bool:
    is_near = len(one.sketch) == len(other.sketch) and (not one.sketch or distance(one.sketch, other.sketch) <= gap)
    has_same_groups = not (one.group_digests and other.group_digests) or one.group_digests == other.group_digests
    return is_near and has_same_groups and not (compare_settings and one.settings != other.settings)
