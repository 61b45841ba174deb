"""The largest few values of each tile, each as a position, a sign and one of the tile's two magnitudes.

Positions are Elias–Fano coded. A tile starts with a bitmap, in which its i-th entry sets the bit at i plus the high
part of its position. Then come the entries' codes, one plane for each bit: the position's low part, the sign, and the
choice of magnitude. Zeros are never entries, so a tile may have fewer than it has room for.

The device only picks the values. All the rest is done on the host, so every device gives the same bytes.
"""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from averager.compression.codecs.base import LARGEST_SUM, Bytes, Codec
from averager.compression.devices import to_device, to_host
from averager.wire.formats import Format

Array = npt.NDArray[Any]

_SPLITTING_ROUNDS = 2


class Topk(Codec):
    def __init__(self, format: Format) -> None:
        super().__init__(format)
        self._tile, self._kept = format.tile, format.kept
        self._low_bits = (format.tile // format.kept).bit_length() - 1
        self._bitmap_bits = format.kept + (format.tile >> self._low_bits)

    def encode(self, values: torch.Tensor) -> tuple[Bytes, Bytes]:
        positions, kept = self._largest(values.view(-1, self._tile))
        is_large, magnitudes = _split_in_two(np.abs(kept, dtype=np.float64))
        # By position, with the zeros last.
        entries = np.sort(np.where(kept != 0, positions, self._tile) << 2 | is_large.view(np.uint8) << 1 | (kept < 0))
        return self._packed(entries >> 2, entries & 3).data, magnitudes.view(np.uint8).ravel().data

    def decode(self, data: Bytes, scales: Bytes, out: torch.Tensor) -> torch.Tensor:
        positions, values = (to_device(part, out.device) for part in self._entries(data, scales))
        return out.zero_().scatter_(0, positions, values)

    def accumulate(self, data: Bytes, scales: Bytes, factor: float, total: torch.Tensor) -> torch.Tensor:
        positions, values = self._entries(data, scales)
        total.scatter_add_(0, positions, values * factor)
        return values

    def flaw_in(self, data: Bytes) -> str | None:
        if (counts := self._bitmaps(data).sum(axis=1)).max() > self._kept:
            return f"a tile has {counts.max()} positions, and the limit is {self._kept}"
        tiles, positions, _ = self._unpacked(data)
        if (positions >= self._tile).any():
            return f"a position is {positions.max()}, in a tile of {self._tile} values"
        if (np.diff(tiles * self._tile + positions) <= 0).any():
            return "a position is repeated or out of order"
        return None

    def is_finite(self, data: Bytes, scales: Bytes) -> bool:
        return bool(np.abs(np.frombuffer(scales, "<f4")).max() <= LARGEST_SUM)

    def _largest(self, tiles: torch.Tensor) -> tuple[Array, Array]:
        """The positions and the values to keep, from the smallest on.

        A value's key is its magnitude, with its place from the tile's end in the last bits. No two keys are equal,
        so ties go to the earlier value, whatever picks the largest.
        """
        bits, last = tiles.view(torch.int32), self._tile - 1
        keys = (bits & 2**31 - self._tile).bitwise_or_(_places(self._tile, tiles.device))
        if keys.is_cpu:  # NumPy is several times faster there
            keys.numpy().partition(-self._kept)
            largest = torch.from_numpy(np.sort(keys.numpy()[:, -self._kept :]))
        else:
            largest = keys.topk(self._kept).values.flip(1)
        places = last - (largest & last)
        positions, kept = to_host(torch.stack([places, bits.gather(1, places.long())])).numpy()
        return positions, kept.view(np.float32)

    def _packed(self, positions: Array, levels: Array) -> Array:
        is_entry, bitmaps = positions < self._tile, np.zeros((len(positions), self._bitmap_bits), bool)
        slots = np.arange(0, bitmaps.size, self._bitmap_bits)[:, None] + np.arange(self._kept)
        bitmaps.ravel()[slots + (positions >> self._low_bits)] = is_entry
        codes = ((positions & 2**self._low_bits - 1 | levels << self._low_bits) * is_entry).astype(np.uint8)
        planes = [(codes >> bit & 1).view(bool) for bit in range(self._low_bits + 2)]
        return np.packbits(np.concatenate([bitmaps, *planes], axis=1), bitorder="little")

    def _bitmaps(self, data: Bytes) -> Array:
        return np.unpackbits(self._rows(data), axis=1, count=self._bitmap_bits, bitorder="little").view(bool)

    def _unpacked(self, data: Bytes) -> tuple[Array, Array, Array]:
        """Each entry's tile, its position in that, and its level: twice the choice of magnitude, plus the sign."""
        bitmaps = self._bitmaps(data)
        planes = np.unpackbits(self._rows(data)[:, self._bitmap_bits // 8 :], axis=1, bitorder="little")
        codes = sum(plane << bit for bit, plane in enumerate(np.hsplit(planes, self._low_bits + 2)))
        slots = np.flatnonzero(np.arange(self._kept) < np.count_nonzero(bitmaps, axis=1, keepdims=True))
        tiles, codes = slots // self._kept, np.take(codes, slots)
        high_parts = np.flatnonzero(bitmaps) - slots - tiles * (self._bitmap_bits - self._kept)
        return tiles, high_parts << self._low_bits | codes & 2**self._low_bits - 1, codes >> self._low_bits

    def _entries(self, data: Bytes, scales: Bytes) -> tuple[torch.Tensor, torch.Tensor]:
        """Their positions in the chunk, and their values."""
        tiles, positions, levels = self._unpacked(data)
        by_level = np.outer(np.frombuffer(scales, "<f4"), np.array([1, -1], np.float32))
        return torch.from_numpy(tiles * self._tile + positions), torch.from_numpy(by_level.take(4 * tiles + levels))

    def _rows(self, data: Bytes) -> Array:
        return np.frombuffer(data, np.uint8).reshape(-1, self.format.value_bytes)


@functools.cache
def _places(tile: int, device: torch.device) -> torch.Tensor:
    return torch.arange(tile - 1, -1, -1, dtype=torch.int32, device=device)


def _split_in_two(sizes: Array) -> tuple[Array, Array]:
    """Two-means of each row, without its zeros. Returns which sizes take the larger magnitude, and both magnitudes."""
    count, total = np.count_nonzero(sizes, axis=1), sizes.sum(axis=1)
    small = large = total / np.maximum(count, 1)
    for _ in range(_SPLITTING_ROUNDS):
        is_large = sizes > (small + large)[:, None] / 2
        large_count, large_total = is_large.sum(axis=1), np.einsum("ij,ij->i", sizes, is_large)
        small = (total - large_total) / np.maximum(count - large_count, 1)
        large = np.where(large_count, large_total / np.maximum(large_count, 1), small)
    return is_large, np.stack([small, large], axis=1).astype("<f4")
