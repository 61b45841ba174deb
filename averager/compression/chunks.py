"""Float32 values to chunks and back. Only storage uses the narrow dtypes: all arithmetic is float32."""

import ctypes
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from averager.compression.devices import to_device, to_host
from averager.errors import NonFiniteChunk, ProtocolError
from averager.wire import pb
from averager.wire.vector import BLOCK, LARGEST_CHUNK, SCALED_DTYPES, scales_size

# Anything larger rounds to infinity in some codec.
LARGEST_VALUE = torch.finfo(torch.bfloat16).max

Bytes = bytes | memoryview

_STORAGE = {
    pb.DTYPE_FLOAT32: torch.float32,
    pb.DTYPE_FLOAT16: torch.float16,
    pb.DTYPE_BFLOAT16: torch.bfloat16,
    pb.DTYPE_INT8: torch.int8,
}
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_EXPONENT_BITS = 0x7F800000
# The bits of the largest magnitude that each dtype may hold. Float32's is LARGEST_VALUE's, and a sum's rounding.
_LARGEST_BITS = {pb.DTYPE_FLOAT32: 0x7F7F0100, pb.DTYPE_FLOAT16: 0x7BFF, pb.DTYPE_BFLOAT16: 0x7F7F}
_HARMLESS_SCALE = LARGEST_VALUE / 2**16


@dataclass(frozen=True, slots=True)
class Encoded:
    """A chunk. Its values stay where they were made or received, since every copy shows in a round's time."""

    offset: int
    dtype: pb.WireDtype
    values: Bytes
    scales: Bytes

    @classmethod
    def checked(cls, offset: int, dtype: pb.WireDtype, values: Bytes, scales: Bytes) -> Self:
        """For all that comes from another process."""
        if dtype not in _STORAGE:
            raise ProtocolError(f"a chunk states dtype {dtype}, which is no wire dtype")
        blocks, rest = divmod(len(values), BLOCK * _STORAGE[dtype].itemsize)
        if rest or not blocks or len(scales) != scales_size(blocks * BLOCK, dtype):
            raise ProtocolError(
                f"a chunk of {pb.Dtype.Name(dtype)} has {len(values)} bytes of values and "
                f"{len(scales)} of scales, which do not make whole blocks"
            )
        if blocks * BLOCK > LARGEST_CHUNK:
            raise ProtocolError(f"a chunk has {blocks * BLOCK} values, and the limit is {LARGEST_CHUNK}")
        chunk = cls(offset, dtype, values, scales)
        chunk.require_finite()
        return chunk

    def require_finite(self) -> None:
        scales = np.frombuffer(self.scales, "<f4")
        is_finite = self.dtype == pb.DTYPE_INT8 or _is_at_most(self.values, self.dtype)
        if is_finite and len(scales) and not np.abs(scales).max() <= _HARMLESS_SCALE:
            is_finite = _is_at_most(_to_bytes(decode(self)), pb.DTYPE_FLOAT32)
        if not is_finite:
            raise NonFiniteChunk(f"values {self.offset} to {self.stop} are not all finite")

    def before(self, stop: int) -> "Encoded":
        """The blocks of this chunk that lie before a point of the vector."""
        count = stop - self.offset
        values = memoryview(self.values)[: count * _STORAGE[self.dtype].itemsize]
        return Encoded(self.offset, self.dtype, values, self.scales[: scales_size(count, self.dtype)])

    @property
    def stop(self) -> int:
        return self.offset + len(self.values) // _STORAGE[self.dtype].itemsize

    @property
    def size_bytes(self) -> int:
        return len(self.values) + len(self.scales)


def encode(values: torch.Tensor, dtype: pb.WireDtype, offset: int = 0) -> Encoded:
    """Encodes whole blocks of float32 on their own device, and leaves them unchanged."""
    if dtype not in SCALED_DTYPES:
        return Encoded(offset, dtype, _to_bytes(values.to(_STORAGE[dtype], copy=values.is_cpu)), b"")
    blocks = values.view(-1, BLOCK)
    scaled = blocks.abs()
    peaks = scaled.view(torch.int32).amax(dim=1, keepdim=True)  # in the order of the floats, and twice as fast
    if dtype == pb.DTYPE_FLOAT16:
        # A power of two changes no mantissa. This one puts the block's peak just below fp16's top binade.
        scales = peaks.bitwise_and_(_EXPONENT_BITS).view(torch.float32).mul_(2.0**-14)
    else:
        scales = peaks.view(torch.float32).div_(127)
    torch.div(blocks, scales.clamp_(min=_SMALLEST_SCALE), out=scaled)
    if dtype == pb.DTYPE_INT8:
        scaled.round_()
    return Encoded(offset, dtype, _to_bytes(scaled.to(_STORAGE[dtype])), _to_bytes(scales))


def decode(chunk: Encoded, out: torch.Tensor | None = None) -> torch.Tensor:
    """The chunk's values as float32: in `out`, decoded on its device, or else in a new tensor on the CPU."""
    stored = _view(chunk.values, _STORAGE[chunk.dtype])
    values = stored.to(torch.float32, copy=True) if out is None else out.copy_(to_device(stored, out.device))
    if chunk.scales:
        values.view(-1, BLOCK).mul_(to_device(_view(chunk.scales, torch.float32), values.device).view(-1, 1))
    return values


def norm_of(values: torch.Tensor) -> float:
    """Of float32 values, whose squares may well be beyond float32 at either end."""
    norm = float(torch.linalg.vector_norm(values))
    return norm if 1e-12 < norm < 1e18 else float(torch.linalg.vector_norm(values.cpu().double()))


def _is_at_most(data: Bytes, dtype: pb.WireDtype) -> bool:
    """Compares bits: the signed maximum is the largest positive value's, the unsigned the largest negative one's."""
    size, largest = _STORAGE[dtype].itemsize, _LARGEST_BITS[dtype]
    signed, unsigned = (int(np.frombuffer(data, f"<{kind}{size}").max()) for kind in "iu")
    return signed <= largest and unsigned <= largest | 1 << 8 * size - 1


def _to_bytes(tensor: torch.Tensor) -> memoryview:
    return to_host(tensor).view(-1).view(torch.uint8).numpy().data  # NumPy has no bfloat16


def _view(data: Bytes, dtype: torch.dtype) -> torch.Tensor:
    """Nothing writes to it, but torch would warn of a read-only buffer."""
    if isinstance(data, memoryview) and not data.readonly:
        return torch.frombuffer(data, dtype=dtype)
    alias = (ctypes.c_char * len(data)).from_address(np.frombuffer(data, np.uint8).ctypes.data)
    alias.owner = data  # type: ignore[attr-defined]
    return torch.frombuffer(alias, dtype=dtype)
