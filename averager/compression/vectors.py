"""A round's vector as it lies in a trainer's tensors."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import torch

from averager.compression.chunks import Encoded, decode, encode
from averager.compression.devices import HOST, Fence, is_confined, stack_on, to_device
from averager.compression.finite import fits_float32, norm_of
from averager.errors import TensorError
from averager.wire import pb
from averager.wire.vector import BLOCK, LARGEST_CHUNK, chunk_ranges, padded

_LARGEST_HALF = torch.finfo(torch.float16).max
_VALUES_TO_HOST_AT_ONCE = 2**24


class Source(Protocol):
    """A vector to send. Each range that is asked for is whole tiles, and fits in a chunk."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> torch.Tensor:
        """As contiguous float32, on any device. It may be a view: do not write."""

    def encode(self, start: int, stop: int, dtype: pb.WireDtype) -> Encoded:
        """Unlike `read`, this is safe on any thread."""


def read_chunk(source: Source, start: int, stop: int, dtype: pb.WireDtype) -> Encoded:
    try:
        return source.encode(start, stop, dtype)
    except (RuntimeError, MemoryError) as error:  # how torch reports a device's trouble
        raise TensorError(f"The tensors could not be read: {error}") from error


def norm_before(source: Source, stop: int) -> float:
    if not (spans := list(chunk_ranges(0, stop, LARGEST_CHUNK, stop))):
        return 0.0
    norm = math.hypot(*stack_on(HOST, (torch.linalg.vector_norm(source.read(*span)) for span in spans)).tolist())
    return norm if fits_float32(norm) else math.hypot(*(norm_of(source.read(*span)) for span in spans))


class TensorVector:
    """Tensors of any dtype, device and stride, seen as one padded vector without being copied into one."""

    def __init__(self, tensors: Iterable[torch.Tensor], tile: int = BLOCK, exact: Iterable[torch.Tensor] = ()) -> None:
        """The `exact` tensors come last, and are padded to blocks whatever the tile."""
        tiled = [(t, size) for part, size in ((tensors, tile), (exact, BLOCK)) for t in part if t.numel()]
        self._tensors = [tensor for tensor, _ in tiled]
        self._offsets = [0, *itertools.accumulate(padded(tensor.numel(), size) for tensor, size in tiled)]
        self._fence = Fence(self._tensors)

    def __len__(self) -> int:
        return self._offsets[-1]

    def for_any_thread(self) -> "TensorVector":
        """Itself, or a copy on the host if it lies on a confined device."""
        if not any(is_confined(tensor.device) for tensor in self._tensors):
            return self
        spans = chunk_ranges(0, len(self), _VALUES_TO_HOST_AT_ONCE, len(self))
        return TensorVector(self.read(*span).cpu() for span in spans)

    def read(self, start: int, stop: int) -> torch.Tensor:
        pieces, lengths = self._pieces(start, stop)
        if _is_whole_range(pieces[0], stop - start):
            return pieces[0]
        devices = _devices_of(pieces)
        make = torch.zeros if any(lengths[1::2]) or len(devices) > 1 else torch.empty
        values, *others = parts = [make(stop - start, dtype=torch.float32, device=device) for device in devices]
        for part in parts:  # each device gathers its own pieces, so that they cross in one copy
            for slot, piece in _slots(part, pieces, lengths):
                slot.copy_(piece)
        for part in others:
            values += to_device(part, values.device)
        return values

    def encode(self, start: int, stop: int, dtype: pb.WireDtype) -> Encoded:
        with self._fence.passed():
            return encode(self.read(start, stop), dtype, start)

    def write(self, chunks: Iterable[Encoded]) -> None:
        for chunk in chunks:
            self.fill(chunk.offset, chunk.stop, functools.partial(decode, chunk))

    def fill(self, start: int, stop: int, compute: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """`compute` writes a range's values into the float32 tensor that it gets. Meta tensors only hold a place."""
        pieces, lengths = self._pieces(start, stop)
        if _is_whole_range(pieces[0], stop - start) and not pieces[0].is_meta:
            compute(pieces[0])
            return
        for device in _devices_of([piece for piece in pieces if not piece.is_meta]):
            values = compute(torch.empty(stop - start, dtype=torch.float32, device=device))
            # Not `_foreach_copy_`: on CUDA some releases of torch take every target for the first one's dtype.
            for slot, piece in _slots(values, pieces, lengths):
                piece.copy_(slot)
        saturate(pieces)

    def _pieces(self, start: int, stop: int) -> tuple[list[torch.Tensor], list[int]]:
        """Views of the tensors' values in a range, and in turn each view's length and that of its padding."""
        first, last = bisect.bisect_right(self._offsets, start) - 1, bisect.bisect_left(self._offsets, stop)
        pieces: list[torch.Tensor] = []
        lengths: list[int] = []
        spans = itertools.pairwise(self._offsets[first : last + 1])
        for tensor, (offset, end) in zip(self._tensors[first:last], spans, strict=True):
            low, high = max(start - offset, 0), min(stop - offset, tensor.numel())
            for piece in _views(tensor, low, high):
                pieces.append(piece)
                lengths += piece.numel(), 0
            lengths[-1] = min(stop, end) - offset - high
        return pieces, lengths


def saturate(tensors: Iterable[torch.Tensor]) -> None:
    """Keeps fp16 tensors finite where the mean lies beyond their range."""
    for tensor in tensors:
        if tensor.dtype == torch.float16:
            tensor.clamp_(-_LARGEST_HALF, _LARGEST_HALF)


def _devices_of(pieces: list[torch.Tensor]) -> list[torch.device]:
    return list(dict.fromkeys(piece.device for piece in pieces))


def _is_whole_range(piece: torch.Tensor, length: int) -> bool:
    return piece.shape == (length,) and piece.dtype == torch.float32 and piece.is_contiguous()


def _slots(
    values: torch.Tensor, pieces: list[torch.Tensor], lengths: list[int]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """For each piece on the device of `values`: its place in them, and the piece."""
    for slot, piece in zip(values.split_with_sizes(lengths)[::2], pieces, strict=True):
        if piece.device == values.device:
            yield slot if piece.dim() == 1 else slot.view_as(piece), piece


def _views(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """A few views that cover a range of a tensor's values in row-major order, whatever its strides."""
    if stop - start == tensor.numel():
        yield tensor
        return
    if tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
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
