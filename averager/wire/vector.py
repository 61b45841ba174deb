"""The geometry of the vector that a round averages: its tensors end to end, each padded to whole tiles."""

from collections.abc import Iterator, Sequence

from averager import limits
from averager.wire import pb

# The tile of a dense codec. No tile spans two tensors, so a huge tensor cannot round its neighbour to zero.
BLOCK = 256
# 1 MiB of float32: converted while still in cache, and well under gRPC's message limit.
LARGEST_CHUNK = 1024 * BLOCK
MOST_CHUNKS = limits.VALUES // LARGEST_CHUNK


def padded(values: int, tile: int = BLOCK) -> int:
    return -(-values // tile) * tile


def length_of(shares: Sequence[pb.Share]) -> int:
    return shares[-1].stop if shares else 0


def geometry_of(message: pb.Offer | pb.Plan) -> tuple[int, ...]:
    """What an offer must have in common with a plan for its chunks to fit."""
    values = message.values if isinstance(message, pb.Offer) else length_of(message.shares)
    return message.phase, message.reduction, values, message.exact_values


def chunk_ranges(start: int, stop: int, chunk_values: int, exact_from: int) -> Iterator[tuple[int, int]]:
    """A chunk has one dtype, so none spans the point at which the exact values begin."""
    middle = min(max(exact_from, start), stop)
    for low, high in (start, middle), (middle, stop):
        for first in range(low, high, chunk_values):
            yield first, min(first + chunk_values, high)


def dtype_at(offset: int, exact_from: int, dtype: pb.WireDtype) -> pb.WireDtype:
    """The exact values at the vector's end travel as float32, whatever the codec."""
    return pb.DTYPE_FLOAT32 if offset >= exact_from else dtype
