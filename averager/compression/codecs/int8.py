"""Whole numbers from −127 to 127, times a scale for each block."""

import torch

from averager.compression.codecs.base import ScaledCodec


class Int8(ScaledCodec):
    storage = torch.int8

    def scales_for(self, peaks: torch.Tensor) -> torch.Tensor:
        return peaks.div_(127)
