"""Float32 as it is."""

import torch

from averager.compression.codecs.base import Codec


class Fp32(Codec):
    storage = torch.float32
    largest_bits = 0x7F7F0100  # bfloat16's largest value, and a sum's rounding
