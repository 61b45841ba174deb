"""The two forms of a round's vector: tensors where they lie, and encoded chunks."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch

from averager.compression.codecs import Encoded, decode
from averager.vector import padded


class Source(Protocol):
    def read(self, start: int, stop: int) -> torch.Tensor:
        """A range of whole blocks as contiguous float32, on any device. It may be a view: do not write."""


class ChunkVector:
    """Consecutive chunks, from offset 0."""

    def __init__(self, chunks: Sequence[Encoded]) -> None:
        self._chunks = chunks
        self._offsets = [chunk.offset for chunk in chunks]

    def read(self, start: int, stop: int) -> torch.Tensor:
        first, last = bisect.bisect_right(self._offsets, start) - 1, bisect.bisect_left(self._offsets, stop)
        parts = [decode(chunk.cut(start, stop)) for chunk in self._chunks[first:last]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


class TensorVector:
    """Tensors of any dtype, device and stride, seen as one padded vector without being copied into one."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [t.view(-1) if t.is_contiguous() else t for t in tensors if t.numel()]
        self._offsets = [0, *itertools.accumulate(padded(tensor.numel()) for tensor in self._tensors)]

    def __len__(self) -> int:
        return self._offsets[-1]

    def read(self, start: int, stop: int) -> torch.Tensor:
        pieces = list(self._pieces(start, stop))
        if (whole := _as_whole_range(pieces, stop - start)) is not None:
            return whole
        values = torch.zeros(stop - start, dtype=torch.float32, device=pieces[0][1].device)
        for at, piece in pieces:
            _slot(values, at, piece).copy_(piece)
        return values

    def write(self, chunks: Iterable[Encoded]) -> None:
        for chunk in chunks:
            pieces = list(self._pieces(chunk.offset, chunk.stop))
            if (whole := _as_whole_range(pieces, chunk.stop - chunk.offset)) is not None:
                decode(chunk, out=whole)
                continue
            values = decode(chunk)
            for at, piece in pieces:
                store(_slot(values, at, piece), piece)

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Views of the tensors' values in a range, each with its position in that range."""
        first, last = bisect.bisect_right(self._offsets, start) - 1, bisect.bisect_left(self._offsets, stop)
        for tensor, offset in zip(self._tensors[first:last], self._offsets[first:last], strict=True):
            at = max(offset - start, 0)
            for piece in _views(tensor, max(start - offset, 0), min(stop - offset, tensor.numel())):
                yield at, piece
                at += piece.numel()


def store(values: torch.Tensor, destination: torch.Tensor) -> None:
    """Copies float32 values. Where others' mean is beyond fp16, an fp16 tensor saturates and stays finite."""
    destination.copy_(values)
    if destination.dtype == torch.float16:
        largest = torch.finfo(torch.float16).max
        destination.clamp_(-largest, largest)


def _as_whole_range(pieces: list[tuple[int, torch.Tensor]], length: int) -> torch.Tensor | None:
    piece = pieces[0][1]
    fits = piece.shape == (length,) and piece.dtype == torch.float32 and piece.is_contiguous()
    return piece if fits else None


def _slot(values: torch.Tensor, at: int, piece: torch.Tensor) -> torch.Tensor:
    slot = values[at : at + piece.numel()]
    return slot if piece.dim() == 1 else slot.view(piece.shape)


def _views(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """A few views that cover a range of a tensor's values in row-major order, whatever its strides."""
    if stop - start == tensor.numel():
        yield tensor
        return
    row = math.prod(tensor.shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if inside == 0 and (rows := (stop - start) // row):
            yield tensor[index : index + rows]
            start += rows * row
        else:
            length = min(row - inside, stop - start)
            yield from _views(tensor[index], inside, inside + length)
            start += length
