"""The upper half of a float32, which has the same range and so needs no scales."""

import torch

from averager.compression.codecs.base import Codec


class Bf16(Codec):
    storage = torch.bfloat16
    largest_bits = 0x7F7F
