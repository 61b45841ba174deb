"""Whole numbers from −7 to 7, times a scale for each block. A byte holds two, with the earlier in its low half."""

import torch

from averager.compression.codecs.base import Bytes, ScaledCodec, to_bytes, view_as
from averager.compression.devices import to_device

_LOTTERY_BITS = 10


class Int4(ScaledCodec):
    storage = torch.int8

    def scales_for(self, peaks: torch.Tensor) -> torch.Tensor:
        return peaks.div_(7)

    def encode(self, values: torch.Tensor) -> tuple[Bytes, Bytes]:
        scaled, scales = self.scaled(values)
        return _packed(scaled.round_()), to_bytes(scales)

    def encode_mean(self, values: torch.Tensor) -> tuple[Bytes, Bytes]:
        """A value that is always small beside its neighbours would always round to zero, and never be learnt.

        So it becomes ±1 with the chance that makes it right on average. Its own last bits draw the lot.
        """
        scaled, scales = self.scaled(values)
        lots = (scaled.view(torch.int32) & 2**_LOTTERY_BITS - 1).float().add_(0.5).div_(2**_LOTTERY_BITS)
        wins = lots.lt_(scaled.abs()).copysign_(scaled)
        return _packed(torch.where(scaled.round_() == 0, wins, scaled, out=scaled)), to_bytes(scales)

    def unscaled(self, data: Bytes, out: torch.Tensor) -> torch.Tensor:
        pairs = to_device(view_as(data, torch.int8), out.device)
        out[0::2], out[1::2] = pairs << 4 >> 4, pairs >> 4
        return out


def _packed(rounded: torch.Tensor) -> Bytes:
    numbers = rounded.view(-1).to(torch.int8)
    return to_bytes(numbers[0::2] & 0xF | numbers[1::2] << 4)
