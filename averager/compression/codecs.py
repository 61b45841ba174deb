"""Float32 values to chunks and back. Only storage uses the narrow dtypes: all arithmetic is float32."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from averager.errors import ProtocolError
from averager.v1 import tensor_pb2 as pb
from averager.vector import BLOCK, SCALED_DTYPES

# Anything larger rounds to infinity in some codec.
LARGEST_VALUE = torch.finfo(torch.bfloat16).max

_STORAGE = {
    pb.DTYPE_FLOAT32: torch.float32,
    pb.DTYPE_FLOAT16: torch.float16,
    pb.DTYPE_BFLOAT16: torch.bfloat16,
    pb.DTYPE_INT8: torch.int8,
}
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True, slots=True)
class Encoded:
    """A checked chunk. Each read of a protobuf `bytes` field copies it, so they are read once, into this."""

    offset: int
    dtype: pb.Dtype.ValueType
    values: bytes
    scales: bytes

    @classmethod
    def from_message(cls, chunk: pb.Chunk) -> Self:
        encoded = cls(chunk.offset, chunk.dtype, chunk.values, chunk.scales)
        if encoded.dtype not in _STORAGE:
            raise ProtocolError(f"a chunk states dtype {encoded.dtype}, which is no wire dtype")
        blocks, rest = divmod(len(encoded.values), BLOCK * _STORAGE[encoded.dtype].itemsize)
        if rest or not blocks or len(encoded.scales) != (4 * blocks if encoded.dtype in SCALED_DTYPES else 0):
            raise ProtocolError(
                f"a chunk of {pb.Dtype.Name(encoded.dtype)} has {len(encoded.values)} bytes of values and "
                f"{len(encoded.scales)} of scales, which do not make whole blocks"
            )
        return encoded

    def fill(self, chunk: pb.Chunk) -> pb.Chunk:
        """Writes into a message in place, since protobuf would copy a finished one into its parent."""
        chunk.offset, chunk.dtype, chunk.values, chunk.scales = (
            self.offset,
            self.dtype,
            self.values,
            self.scales,
        )
        return chunk

    def cut(self, start: int, stop: int) -> "Encoded":
        """The blocks of this chunk that lie in a range of the vector."""
        first, last = max(start - self.offset, 0), stop - self.offset
        size = _STORAGE[self.dtype].itemsize
        scales = self.scales[4 * first // BLOCK : 4 * last // BLOCK]
        return Encoded(self.offset + first, self.dtype, self.values[first * size : last * size], scales)

    @property
    def stop(self) -> int:
        return self.offset + len(self.values) // _STORAGE[self.dtype].itemsize

    @property
    def size_bytes(self) -> int:
        return len(self.values) + len(self.scales)


def encode(values: torch.Tensor, dtype: pb.Dtype.ValueType, offset: int = 0) -> Encoded:
    """Encodes whole blocks of float32 on their own device, and leaves them unchanged."""
    if dtype not in SCALED_DTYPES:
        return Encoded(offset, dtype, _to_bytes(values.to(_STORAGE[dtype])), b"")
    blocks = values.view(-1, BLOCK)
    scaled = blocks.abs()
    peaks = scaled.amax(dim=1, keepdim=True)
    if dtype == pb.DTYPE_FLOAT16:
        # A power of two changes no mantissa. This one puts the block's peak just below fp16's top binade.
        scales = (peaks.view(torch.int32) & _EXPONENT_BITS).view(torch.float32) * 2.0**-14
    else:
        scales = peaks / 127
    torch.div(blocks, scales.clamp_(min=_SMALLEST_SCALE), out=scaled)
    if dtype == pb.DTYPE_INT8:
        scaled.round_()
    return Encoded(offset, dtype, _to_bytes(scaled.to(_STORAGE[dtype])), _to_bytes(scales))


def decode(chunk: Encoded, out: torch.Tensor | None = None) -> torch.Tensor:
    """The chunk's values as float32: in `out` if it is given, else in a new tensor on the CPU."""
    stored = _view(chunk.values).view(_STORAGE[chunk.dtype])
    values = stored.to(torch.float32, copy=True) if out is None else out.copy_(stored)
    if chunk.scales:
        scales = _view(chunk.scales).view(torch.float32).to(values.device)
        values.view(-1, BLOCK).mul_(scales.view(-1, 1))
    return values


def _to_bytes(tensor: torch.Tensor) -> bytes:
    # NumPy has no bfloat16. This may be the caller's own memory, which `.numpy()` would make unresizable for good.
    return np.from_dlpack(tensor.cpu().view(torch.uint8)).tobytes()


class _Writable:
    """Shows `bytes` to NumPy as writable: torch would warn of a read-only array. Nothing writes to it."""

    def __init__(self, data: bytes) -> None:
        self._owner = np.frombuffer(data, np.uint8)
        interface = self._owner.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


def _view(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.asarray(_Writable(data)))
