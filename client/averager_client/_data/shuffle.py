"""The order in which a run goes through a dataset. Every release must compute the same: docs/protocol.md has the rule.

Each pass is a Feistel network's permutation, so any position's index takes a few operations and no list.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

Numbers = npt.NDArray[np.uint64]

_MULTIPLIER, _HALF_A_WORD = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


def indices_at(positions: range, length: int, seed: int) -> Iterator[int]:
    for number in range(positions.start // length, -(-positions.stop // length)):
        first = number * length
        places = np.arange(max(positions.start - first, 0), min(positions.stop - first, length), dtype=np.uint64)
        keys = np.frombuffer(hashlib.blake2b(f"{seed} {number}".encode()).digest(), "<u8")
        yield from _permuted(places, length, keys).tolist()


def _permuted(places: Numbers, length: int, keys: Numbers) -> Numbers:
    """The network permutes a power of four, and is applied again to whatever it takes beyond the length."""
    half_bits = ((length - 1).bit_length() + 1) // 2
    indices = _through_network(places, half_bits, keys)
    while (is_beyond := indices >= length).any():
        indices[is_beyond] = _through_network(indices[is_beyond], half_bits, keys)
    return indices


def _through_network(numbers: Numbers, half_bits: int, keys: Numbers) -> Numbers:
    shift, mask = np.uint64(half_bits), np.uint64(2**half_bits - 1)
    left, right = numbers >> shift, numbers & mask
    for key in keys:
        left, right = right, (left + _scrambled(right + key)) & mask
    joined: Numbers = left << shift | right
    return joined


def _scrambled(numbers: Numbers) -> Numbers:
    numbers = numbers * _MULTIPLIER
    return ((numbers ^ numbers >> _HALF_A_WORD) * _MULTIPLIER) >> _HALF_A_WORD
