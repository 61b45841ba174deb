"""Who sends what in an attempt, and how one range of all that they send becomes one."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from averager.compression.chunks import Encoded, decode
from averager.compression.codecs import CODECS
from averager.compression.finite import norm_of
from averager.wire import pb
from averager.wire.clipping import with_weight
from averager.wire.formats import dtype_of_mean, most_precise
from averager.wire.vector import chunk_ranges, length_of


class Part(NamedTuple):
    """One vector that crosses the network."""

    peer: str
    contributions: list[pb.Contribution]
    factor: float  # in the sum

    @property
    def dtype(self) -> pb.WireDtype:
        dtype = most_precise(contribution.wire_dtype for contribution in self.contributions)
        return dtype_of_mean(dtype) if len(self.contributions) > 1 else dtype


def parts_of(plan: pb.Plan) -> list[Part]:
    """In the plan's order. For a mean, a peer sums its own trainers first. The other reductions need each apart."""
    weighted = with_weight(plan.contributions)
    if plan.reduction != pb.REDUCTION_MEAN:
        return [Part(contribution.peer, [contribution], contribution.factor) for contribution in weighted]
    total = sum(contribution.weight for contribution in weighted)  # normalised first, so that no sum overflows
    by_peer: dict[str, list[pb.Contribution]] = {}
    for contribution in weighted:
        by_peer.setdefault(contribution.peer, []).append(contribution)
    return [Part(peer, own, sum(c.weight / total for c in own)) for peer, own in by_peer.items()]


def exact_from(plan: pb.Plan) -> int:
    return length_of(plan.shares) - plan.exact_values


def share_ranges(plan: pb.Plan, share: pb.Share) -> list[tuple[int, int]]:
    return list(chunk_ranges(share.start, share.stop, plan.chunk_values, exact_from(plan)))


def weighted_sum(factors: Sequence[float], chunks: Iterable[Encoded], norms: list[float] | None = None) -> torch.Tensor:
    """In float32 and in order. Each chunk's norm is appended to `norms`, if that is given."""
    total = decode(next(rest := iter(chunks)))
    if norms is not None:
        norms.append(norm_of(total))
    total.mul_(factors[0])
    for factor, chunk in zip(factors[1:], rest, strict=True):
        values = CODECS[chunk.dtype].accumulate(chunk.values, chunk.scales, factor, total)
        if norms is not None:
            norms.append(norm_of(values))
    return total


def median(chunks: Sequence[Encoded]) -> torch.Tensor:
    """Of each value. A sorting network is several times faster than torch's sort along a short dimension."""
    rows = [decode(chunk) for chunk in chunks]
    spare = torch.empty_like(rows[0])
    for low, high in _comparisons(len(rows)):
        torch.minimum(rows[low], rows[high], out=spare)
        torch.maximum(rows[low], rows[high], out=rows[high])
        rows[low], spare = spare, rows[low]
    middle = len(rows) // 2
    return rows[middle] if len(rows) % 2 else rows[middle].mul_(0.5).add_(rows[middle - 1], alpha=0.5)


@functools.lru_cache(maxsize=16)
def _comparisons(count: int) -> list[tuple[int, int]]:
    """The sorting network's comparisons that the one or two middle rows depend on."""
    needed, kept = {(count - 1) // 2, count // 2}, []
    for pair in reversed(list(_merge_exchange(count))):
        if not needed.isdisjoint(pair):
            needed.update(pair)
            kept.append(pair)
    return kept[::-1]


def _merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's sorting network."""
    powers = [1 << exponent for exponent in reversed(range((count - 1).bit_length()))]
    for bit in powers:
        for distance, wanted in [(bit, 0), *((power - bit, bit) for power in powers if power > bit)]:
            yield from ((row, row + distance) for row in range(count - distance) if row & bit == wanted)
