"""Chunks: ranges of a round's vector in some codec. Only storage is narrow, and all arithmetic is float32."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from averager.compression.codecs import CODECS
from averager.compression.codecs.base import Bytes
from averager.errors import NonFiniteChunk, ProtocolError
from averager.wire import pb
from averager.wire.formats import FORMATS
from averager.wire.vector import LARGEST_CHUNK


class Encoded(NamedTuple):
    """A chunk. Its bytes stay where they were made or received, since every copy adds to a round's time."""

    offset: int
    dtype: pb.WireDtype
    values: Bytes
    scales: Bytes

    @classmethod
    def checked(cls, offset: int, dtype: pb.WireDtype, values: Bytes, scales: Bytes) -> Self:
        """For all that comes from another process."""
        if (format := FORMATS.get(dtype)) is None:
            raise ProtocolError(f"a chunk states dtype {dtype}, which is no wire dtype")
        tiles, rest = divmod(len(values), format.value_bytes)
        if rest or not tiles or len(scales) != tiles * format.scale_bytes:
            sizes = f"{len(values)} bytes of values and {len(scales)} of scales"
            raise ProtocolError(f"a chunk of {format.name} has {sizes}, which do not make whole tiles")
        if tiles * format.tile > LARGEST_CHUNK:
            raise ProtocolError(f"a chunk has {tiles * format.tile} values, and the limit is {LARGEST_CHUNK}")
        if flaw := CODECS[dtype].flaw_in(values):
            raise ProtocolError(f"a chunk of {format.name} is malformed: {flaw}")
        return cls(offset, dtype, values, scales).require_finite()

    @property
    def stop(self) -> int:
        format = FORMATS[self.dtype]
        return self.offset + len(self.values) // format.value_bytes * format.tile

    @property
    def size_bytes(self) -> int:
        return len(self.values) + len(self.scales)

    def require_finite(self) -> Self:
        if not CODECS[self.dtype].is_finite(self.values, self.scales):
            raise NonFiniteChunk(f"values {self.offset} to {self.stop} are not all finite")
        return self

    def cut(self, start: int, stop: int) -> "Encoded":
        """A view of the tiles in a range of the vector."""
        format = FORMATS[self.dtype]
        first, last = (start - self.offset) // format.tile, (stop - self.offset) // format.tile
        values = memoryview(self.values)[first * format.value_bytes : last * format.value_bytes]
        return Encoded(start, self.dtype, values, self.scales[first * format.scale_bytes : last * format.scale_bytes])


class Mean(NamedTuple):
    """The committed result of one phase, still encoded."""

    plan: pb.Plan
    chunks: Sequence[Encoded]
    bytes_sent: int


def encode(values: torch.Tensor, dtype: pb.WireDtype, offset: int = 0) -> Encoded:
    return Encoded(offset, dtype, *CODECS[dtype].encode(values))


def encode_mean(values: torch.Tensor, dtype: pb.WireDtype, offset: int = 0) -> Encoded:
    return Encoded(offset, dtype, *CODECS[dtype].encode_mean(values))


def decode(chunk: Encoded, out: torch.Tensor | None = None) -> torch.Tensor:
    """The chunk's values as float32: in `out`, or else in a new tensor on the CPU."""
    if out is None:
        out = torch.empty(chunk.stop - chunk.offset, dtype=torch.float32, device="cpu")
    return CODECS[chunk.dtype].decode(chunk.values, chunk.scales, out)
