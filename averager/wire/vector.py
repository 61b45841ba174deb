"""The geometry of the vector that a round averages: its tensors end to end, each padded to whole blocks."""

from collections.abc import Iterable, Iterator

from averager.wire import pb

# Values that share one scale. No block spans two tensors, so a huge tensor cannot flush its neighbour.
BLOCK = 256
# 1 MiB of float32: converted while still in cache, and well under gRPC's message limit.
LARGEST_CHUNK = 1024 * BLOCK

SCALED_DTYPES = (pb.DTYPE_FLOAT16, pb.DTYPE_INT8)
VALUE_BYTES = {pb.DTYPE_FLOAT32: 4, pb.DTYPE_FLOAT16: 2, pb.DTYPE_BFLOAT16: 2, pb.DTYPE_INT8: 1}
_BY_PRECISION = [pb.DTYPE_INT8, pb.DTYPE_BFLOAT16, pb.DTYPE_FLOAT16, pb.DTYPE_FLOAT32]


def most_precise(dtypes: Iterable[pb.WireDtype]) -> pb.WireDtype:
    return max(dtypes, key=_BY_PRECISION.index)


def megabits(values: int, dtype: pb.WireDtype) -> float:
    return 8e-6 * encoded_size(values, dtype)


def encoded_size(values: int, dtype: pb.WireDtype) -> int:
    return values * VALUE_BYTES[dtype] + scales_size(values, dtype)


def scales_size(values: int, dtype: pb.WireDtype) -> int:
    return 4 * values // BLOCK if dtype in SCALED_DTYPES else 0


def padded(values: int) -> int:
    return -(-values // BLOCK) * BLOCK


def chunk_ranges(start: int, stop: int, chunk_values: int, exact_from: int) -> Iterator[tuple[int, int]]:
    """The values from `exact_from` on travel as float32, and a chunk has one dtype, so none spans that point."""
    middle = min(max(exact_from, start), stop)
    for low, high in (start, middle), (middle, stop):
        for first in range(low, high, chunk_values):
            yield first, min(first + chunk_values, high)
