"""What a codec must do, and the two kinds that there are: a cast, and a cast with a scale for each block."""

import abc
import ctypes

import numpy as np
import torch

from averager.compression.devices import to_device, to_host
from averager.wire.formats import Format
from averager.wire.vector import BLOCK

Bytes = bytes | memoryview

LARGEST_VALUE = torch.finfo(torch.bfloat16).max  # anything larger rounds to infinity in some codec
LARGEST_SUM = LARGEST_VALUE + 2.0**112  # with a sum's rounding


class Codec:
    """Turns whole tiles of float32 into bytes and back, with no state. Its sizes are in `wire/formats.py`."""

    storage: torch.dtype
    largest_bits: int  # of the largest magnitude that may arrive

    def __init__(self, format: Format) -> None:
        self.format = format

    def encode(self, values: torch.Tensor) -> tuple[Bytes, Bytes]:
        """The values' bytes and the scales'. It works on the values' device, and leaves them unchanged."""
        return to_bytes(values.to(self.storage, copy=values.is_cpu)), b""

    def encode_mean(self, values: torch.Tensor) -> tuple[Bytes, Bytes]:
        """For a reducer, which has no error buffer to catch what the codec leaves out."""
        return self.encode(values)

    def decode(self, data: Bytes, scales: Bytes, out: torch.Tensor) -> torch.Tensor:
        """Into float32, on the device of `out`. Every machine must get the same bits."""
        return out.copy_(to_device(view_as(data, self.storage), out.device))

    def accumulate(self, data: Bytes, scales: Bytes, factor: float, total: torch.Tensor) -> torch.Tensor:
        """Adds the values, times a factor, to a float32 sum. Returns them for their norm, so zeros may be left out."""
        values = self.decode(data, scales, torch.empty_like(total))
        total.add_(values, alpha=factor)
        return values

    def flaw_in(self, data: Bytes) -> str | None:
        """Why these bytes cannot be decoded, in a codec where that can be."""
        return None

    def is_finite(self, data: Bytes, scales: Bytes) -> bool:
        """Compares bits: the signed maximum is the largest positive value's, the unsigned the largest negative's."""
        size = self.storage.itemsize
        signed, unsigned = (int(np.frombuffer(data, f"<{kind}{size}").max()) for kind in "iu")
        return signed <= self.largest_bits and unsigned <= self.largest_bits | 1 << 8 * size - 1


class ScaledCodec(Codec, abc.ABC):
    @abc.abstractmethod
    def scales_for(self, peaks: torch.Tensor) -> torch.Tensor:
        """Takes each block's largest magnitude, and may overwrite it."""

    def scaled(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A new tensor of the blocks, each divided by its scale, and the scales."""
        blocks = values.view(-1, BLOCK)
        scaled = blocks.abs()
        peaks = scaled.view(torch.int32).amax(dim=1, keepdim=True)  # the same order as the floats, and twice as fast
        scales = self.scales_for(peaks.view(torch.float32)).clamp_(min=torch.finfo(torch.float32).tiny)
        return torch.div(blocks, scales, out=scaled), scales

    def encode(self, values: torch.Tensor) -> tuple[Bytes, Bytes]:
        scaled, scales = self.scaled(values)
        rounded = scaled if self.storage.is_floating_point else scaled.round_()
        return to_bytes(rounded.to(self.storage)), to_bytes(scales)

    def decode(self, data: Bytes, scales: Bytes, out: torch.Tensor) -> torch.Tensor:
        factors = to_device(view_as(scales, torch.float32), out.device)
        self.unscaled(data, out).view(-1, BLOCK).mul_(factors.view(-1, 1))
        return out

    def unscaled(self, data: Bytes, out: torch.Tensor) -> torch.Tensor:
        return super().decode(data, b"", out)

    def is_finite(self, data: Bytes, scales: Bytes) -> bool:
        if self.storage.is_floating_point and not super().is_finite(data, scales):
            return False
        if np.abs(factors := np.frombuffer(scales, "<f4")).max() <= LARGEST_VALUE / 2**16:
            return True  # no product can overflow
        out = torch.empty(len(factors) * BLOCK, dtype=torch.float32, device="cpu")
        return float(self.decode(data, scales, out).abs().max()) <= LARGEST_SUM


def to_bytes(tensor: torch.Tensor) -> memoryview:
    return to_host(tensor).view(-1).view(torch.uint8).numpy().data  # NumPy has no bfloat16


def view_as(data: Bytes, dtype: torch.dtype) -> torch.Tensor:
    """Without a copy. Nothing writes to it, so torch's warning about read-only buffers is avoided."""
    if isinstance(data, memoryview) and not data.readonly:
        return torch.frombuffer(data, dtype=dtype)
    alias = (ctypes.c_char * len(data)).from_address(np.frombuffer(data, np.uint8).ctypes.data)
    alias.owner = data  # type: ignore[attr-defined]
    return torch.frombuffer(alias, dtype=dtype)
