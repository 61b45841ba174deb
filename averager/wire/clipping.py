"""The clipped reduction: caps that follow from the norms that trainers declare, and the check of those norms."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

from averager.wire import pb

_CAP = 2.0  # times the round's median, for norms and for weights
_ROUNDING = 1.1  # int8 can add 6.3% to a norm
_SMALLEST_NORM = 1e-30  # below this the codecs' rounding is no longer relative


def set_factors(contributions: Iterable[pb.Contribution]) -> None:
    weighted = with_weight(contributions)
    norm_cap, weight_cap = _cap(c.norm for c in weighted), _cap(c.weight for c in weighted)
    total = sum(min(contribution.weight, weight_cap) for contribution in weighted)
    for contribution in weighted:
        contribution.factor = _shrink(contribution, norm_cap) * min(contribution.weight, weight_cap) / total
        contribution.clipped = contribution.norm > norm_cap or contribution.weight > weight_cap


def shrink_of(plan: pb.Plan, trainer: str) -> float:
    """What the cap on norms has left of a trainer's values: 1 in any other reduction."""
    clipped = [c for c in plan.contributions if c.trainer == trainer and c.clipped]
    return _shrink(clipped[0], _cap(c.norm for c in with_weight(plan.contributions))) if clipped else 1.0


def find_understated_norm(plan: pb.Plan, measured: Mapping[str, Sequence[float]]) -> tuple[pb.Contribution, str] | None:
    """Takes the norms that each reducer measured in its share. Also returns the reducer that measured the most."""
    for index, contribution in enumerate(with_weight(plan.contributions)):
        found = {reducer: norms[index] for reducer, norms in measured.items() if index < len(norms)}
        if math.hypot(*found.values()) > _ROUNDING * contribution.norm + _SMALLEST_NORM:
            return contribution, max(found, key=found.__getitem__)
    return None


def with_weight(contributions: Iterable[pb.Contribution]) -> list[pb.Contribution]:
    return [contribution for contribution in contributions if contribution.weight]


def _cap(amounts: Iterable[float]) -> float:
    """By the lower median, so that the larger of two trainers does not set its own cap."""
    return _CAP * statistics.median_low(amounts)


def _shrink(contribution: pb.Contribution, norm_cap: float) -> float:
    return norm_cap / contribution.norm if contribution.norm > norm_cap else 1.0
