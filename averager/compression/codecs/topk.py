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

from averager.compression.codecs.base import LARGEST_VALUE, Bytes, Codec
from averager.compression.devices import to_device, to_host
from averager.wire.formats import Format

Array = npt.NDArray[Any]

# A key is a value's magnitude without its last bits, then its place from the tile's end, and then its sign.
# No two keys of a tile are equal, so ties go to the earlier value, whatever picks the largest.
_MAGNITUDE_BITS = 0x7FFFE000
_SPLITTING_ROUNDS = 3


class Topk(Codec):
    def __init__(self, format: Format) -> None:
        super().__init__(format)
        self._tile, self._kept = format.tile, format.kept
        self._low_bits = (format.tile // format.kept).bit_length() - 1
        self._bitmap_bits = format.kept + (format.tile >> self._low_bits)

    def encode(self, values: torch.Tensor) -> tuple[Bytes, Bytes]:
        keys = self._largest_keys(values)
        sizes = (keys & _MAGNITUDE_BITS).view(np.float32)
        is_large, magnitudes = _split_in_two(sizes)
        positions = np.where(sizes > 0, self._tile - 1 - (keys >> 1 & self._tile - 1), self._tile)
        entries = np.sort(positions << 2 | is_large << 1 | keys & 1)  # by position, with the zeros last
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
        return (
            "a position is repeated or out of order" if (np.diff(tiles * self._tile + positions) <= 0).any() else None
        )

    def is_finite(self, data: Bytes, scales: Bytes) -> bool:
        return bool(np.abs(np.frombuffer(scales, "<f4")).max() <= LARGEST_VALUE)

    def _largest_keys(self, values: torch.Tensor) -> Array:
        bits = values.view(torch.int32).view(-1, self._tile)
        keys = (bits & _MAGNITUDE_BITS).bitwise_or_(_places(self._tile, values.device)).sub_(bits >> 31)
        if keys.is_cpu:  # NumPy is several times faster there
            return np.sort(np.partition(keys.numpy(), -self._kept)[:, -self._kept :])
        return np.sort(to_host(keys.topk(self._kept, sorted=False).values).numpy())

    def _packed(self, positions: Array, levels: Array) -> Array:
        is_entry, bitmaps = positions < self._tile, np.zeros((len(positions), self._bitmap_bits), bool)
        np.put_along_axis(bitmaps, (positions >> self._low_bits) + np.arange(self._kept), is_entry, axis=1)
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
    return 2 * torch.arange(tile - 1, -1, -1, dtype=torch.int32, device=device)


def _split_in_two(sizes: Array) -> tuple[Array, Array]:
    """Two-means of each row, without its zeros. Returns which sizes take the larger magnitude, and both magnitudes."""
    sizes = sizes.astype(np.float64)
    count, total = np.count_nonzero(sizes, axis=1), sizes.sum(axis=1)
    small = large = total / np.maximum(count, 1)
    for _ in range(_SPLITTING_ROUNDS):
        is_large = sizes > (small + large)[:, None] / 2
        large_count, large_total = np.count_nonzero(is_large, axis=1), (sizes * is_large).sum(axis=1)
        small = (total - large_total) / np.maximum(count - large_count, 1)
        large = np.where(large_count, large_total / np.maximum(large_count, 1), small)
    return is_large, np.stack([small, large], axis=1).astype("<f4")
