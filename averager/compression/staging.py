"""Encoded vectors at rest, and the budget that their memory comes from."""

import gc
import math
import weakref
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch

from averager.compression.chunks import Encoded, decode, encode
from averager.errors import OverLimit, ProtocolError
from averager.wire import pb
from averager.wire.vector import LARGEST_CHUNK, VALUE_BYTES, chunk_ranges, encoded_size, scales_size


class Budget:
    """A buffer counts against it until the last chunk that lies in it is gone."""

    def __init__(self, limit_bytes: float = math.inf) -> None:
        self._limit_bytes = limit_bytes
        self._buffers: weakref.WeakValueDictionary[int, npt.NDArray[np.uint8]] = weakref.WeakValueDictionary()

    def allocate(self, size: int) -> memoryview:
        if size <= self._limit_bytes < size + self._used_bytes():
            gc.collect()  # a traceback may be all that holds some
        if size + (used := self._used_bytes()) > self._limit_bytes:
            raise OverLimit(
                f"{size / 1e6:,.0f} MB are needed, and {used / 1e6:,.0f} of the peer's memory budget of "
                f"{self._limit_bytes / 1e6:,.0f} MB are in use. Raise --memory of `averager serve`"
            )
        buffer = np.empty(size, np.uint8)
        self._buffers[id(buffer)] = buffer
        return buffer.data

    def _used_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())


class EncodedVector:
    """A range of a round's vector in one buffer. Chunks that were kept as they came would fragment the heap."""

    def __init__(self, start: int, stop: int, dtype: pb.WireDtype, exact_from: int, budget: Budget) -> None:
        """The values from `exact_from` on are float32."""
        self._start, self._stop, self._dtype = start, stop, dtype
        self._exact_from = min(max(exact_from, start), stop)
        coded, exact = self._exact_from - start, stop - self._exact_from
        buffer = budget.allocate(encoded_size(coded, dtype) + encoded_size(exact, pb.DTYPE_FLOAT32))
        scales_at, exact_at = coded * VALUE_BYTES[dtype], encoded_size(coded, dtype)
        self._coded, self._scales, self._exact = buffer[:scales_at], buffer[scales_at:exact_at], buffer[exact_at:]

    def put(self, chunk: Encoded) -> Encoded:
        """Returns the copy."""
        values, scales, dtype = self._place(chunk.offset, chunk.stop)
        if (dtype, len(values)) != (chunk.dtype, len(chunk.values)):
            raise ProtocolError(
                f"values {chunk.offset} to {chunk.stop} came as {pb.Dtype.Name(chunk.dtype)}, which does not fit there"
            )
        values[:], scales[:] = chunk.values, chunk.scales
        return Encoded(chunk.offset, dtype, values, scales)

    def chunks(self) -> Iterator[Encoded]:
        return (self._cut(*span) for span in chunk_ranges(self._start, self._stop, LARGEST_CHUNK, self._exact_from))

    def read(self, start: int, stop: int) -> torch.Tensor:
        return decode(self._cut(start, stop))

    def encode(self, start: int, stop: int, dtype: pb.WireDtype) -> Encoded:
        chunk = self._cut(start, stop)
        return chunk if chunk.dtype == dtype else encode(decode(chunk), dtype, start)

    def _cut(self, start: int, stop: int) -> Encoded:
        values, scales, dtype = self._place(start, stop)
        return Encoded(start, dtype, values, scales)

    def _place(self, start: int, stop: int) -> tuple[memoryview, memoryview, pb.WireDtype]:
        is_exact = start >= self._exact_from
        dtype, origin = (pb.DTYPE_FLOAT32, self._exact_from) if is_exact else (self._dtype, self._start)
        first, last, size = start - origin, stop - origin, VALUE_BYTES[dtype]
        values = (self._exact if is_exact else self._coded)[first * size : last * size]
        return values, self._scales[scales_size(first, dtype) : scales_size(last, dtype)], dtype
