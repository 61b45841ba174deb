"""The table of codecs: what a peer must know of each one to check and plan a round, without running it."""

from collections.abc import Iterable
from dataclasses import dataclass

from averager.wire import pb
from averager.wire.vector import BLOCK


@dataclass(frozen=True, slots=True)
class Format:
    name: str  # in `compression=`, and of its file in compression/codecs/
    dtype: pb.WireDtype
    value_bytes: int  # in one block
    scale_bytes: int = 0  # in one block
    is_universal: bool = False  # every release has it. Any other codec is a feature.


# From the least precise to the most.
_TABLE = [
    Format("int8", pb.DTYPE_INT8, value_bytes=BLOCK, scale_bytes=4, is_universal=True),
    Format("bf16", pb.DTYPE_BFLOAT16, value_bytes=2 * BLOCK, is_universal=True),
    Format("fp16", pb.DTYPE_FLOAT16, value_bytes=2 * BLOCK, scale_bytes=4, is_universal=True),
    Format("fp32", pb.DTYPE_FLOAT32, value_bytes=4 * BLOCK, is_universal=True),
]
FORMATS = {format.dtype: format for format in _TABLE}


def most_precise(dtypes: Iterable[pb.WireDtype]) -> pb.WireDtype:
    return max(dtypes, key=list(FORMATS).index)


def encoded_size(values: int, dtype: pb.WireDtype) -> int:
    return values // BLOCK * (FORMATS[dtype].value_bytes + FORMATS[dtype].scale_bytes)


def megabits(values: int, dtype: pb.WireDtype) -> float:
    return 8e-6 * encoded_size(values, dtype)
