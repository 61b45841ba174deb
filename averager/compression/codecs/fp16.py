"""Float16, with scales that keep each block inside its narrow range."""

import torch

from averager.compression.codecs.base import ScaledCodec


class Fp16(ScaledCodec):
    storage = torch.float16
    largest_bits = 0x7BFF

    def scales_for(self, peaks: torch.Tensor) -> torch.Tensor:
        """The power of two that puts the peak between 2¹⁴ and 2¹⁵. Dividing by it changes no mantissa."""
        return peaks.view(torch.int32).bitwise_and_(0x7F800000).view(torch.float32).mul_(2.0**-14)
