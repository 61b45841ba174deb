"""The table of codecs: what a peer must know of each one to check and plan a round, without running it."""

from collections.abc import Iterable
from dataclasses import dataclass

from averager.wire import pb
from averager.wire.vector import BLOCK

_SPARSE_TILE = 16 * BLOCK


@dataclass(frozen=True, slots=True)
class Format:
    name: str  # in `compression=` and, up to any colon, of its file in compression/codecs/
    dtype: pb.WireDtype
    value_bytes: int  # in one tile
    scale_bytes: int = 0  # in one tile
    is_universal: bool = False  # every release has it. Any other codec is a feature.
    tile: int = BLOCK  # values that are encoded together
    kept: int = 0  # of a tile's values, if the codec is sparse
    mean_dtype: pb.WireDtype = pb.DTYPE_UNSPECIFIED  # if a mean needs another codec than its parts
    error_memory: float = 0.0  # how much of what the codec has left out is added to the next contribution


# From the least precise to the most.
_TABLE = [
    Format(
        "topk:3%", pb.DTYPE_TOPK_3, 136, 8, tile=_SPARSE_TILE, kept=120, mean_dtype=pb.DTYPE_TOPK_12, error_memory=0.95
    ),
    Format("topk:12%", pb.DTYPE_TOPK_12, 424, 8, tile=_SPARSE_TILE, kept=480),
    Format("int4", pb.DTYPE_INT4, value_bytes=BLOCK // 2, scale_bytes=4, error_memory=1.0),
    Format("int8", pb.DTYPE_INT8, value_bytes=BLOCK, scale_bytes=4, is_universal=True),
    Format("bf16", pb.DTYPE_BFLOAT16, value_bytes=2 * BLOCK, is_universal=True),
    Format("fp16", pb.DTYPE_FLOAT16, value_bytes=2 * BLOCK, scale_bytes=4, is_universal=True),
    Format("fp32", pb.DTYPE_FLOAT32, value_bytes=4 * BLOCK, is_universal=True),
]
FORMATS = {format.dtype: format for format in _TABLE}


def most_precise(dtypes: Iterable[pb.WireDtype]) -> pb.WireDtype:
    return max(dtypes, key=list(FORMATS).index)


def dtype_of_mean(dtype: pb.WireDtype) -> pb.WireDtype:
    return FORMATS[dtype].mean_dtype or dtype


def tile_of(dtype: pb.WireDtype) -> int:
    """Also for a dtype that this release does not know, and refuses elsewhere."""
    return FORMATS[dtype].tile if dtype in FORMATS else BLOCK


def encoded_size(values: int, dtype: pb.WireDtype) -> int:
    format = FORMATS[dtype]
    return values // format.tile * (format.value_bytes + format.scale_bytes)


def megabits(values: int, dtype: pb.WireDtype) -> float:
    return 8e-6 * encoded_size(values, dtype)
