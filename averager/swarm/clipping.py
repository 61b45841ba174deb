"""The clipped reduction: caps by the norms that trainers claim, and holding them to those claims."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence

from averager.v1 import swarm_pb2 as pb

CAP = 2.0  # times the round's median, for norms and for weights
_ROUNDING = 1.1  # int8 can add 6.3% to a norm
_SMALLEST_NORM = 1e-30  # below this the codecs' rounding is no longer relative


def set_factors(contributions: Iterable[pb.Contribution]) -> None:
    """The lower median, so that of two trainers the larger does not set its own cap."""
    weighted = [contribution for contribution in contributions if contribution.weight]
    norms = [contribution.norm for contribution in weighted if contribution.norm]
    norm_cap = CAP * statistics.median_low(norms) if norms else math.inf
    weight_cap = CAP * statistics.median_low(contribution.weight for contribution in weighted)
    total = sum(min(contribution.weight, weight_cap) for contribution in weighted)
    for contribution in weighted:
        shrink = norm_cap / contribution.norm if contribution.norm > norm_cap else 1.0
        contribution.factor = shrink * min(contribution.weight, weight_cap) / total
        contribution.clipped = contribution.norm > norm_cap or contribution.weight > weight_cap


def find_liar(plan: pb.Plan, measured: Iterable[Sequence[float]]) -> pb.Contribution | None:
    """`measured` holds the norms that each reducer found in its share."""
    weighted = [contribution for contribution in plan.contributions if contribution.weight]
    for contribution, norms in zip(weighted, itertools.zip_longest(*measured, fillvalue=0.0), strict=False):
        if math.hypot(*norms) > _ROUNDING * contribution.norm + _SMALLEST_NORM:
            return contribution
    return None
