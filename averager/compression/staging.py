"""Encoded vectors at rest, and the budget that their memory comes from."""

import gc
import math
import weakref
from collections import deque

import numpy as np
import numpy.typing as npt
import torch

from averager.compression.chunks import Encoded, decode, encode
from averager.errors import OverLimit, ProtocolError
from averager.wire import pb
from averager.wire.formats import FORMATS, encoded_size
from averager.wire.vector import LARGEST_CHUNK, chunk_ranges

Buffer = npt.NDArray[np.uint8]

_SMALLEST_RECYCLED_BYTES = 2**24  # malloc reuses smaller blocks by itself


class Budget:
    """A buffer counts against it until the last chunk that lies in it is gone."""

    def __init__(self, limit_bytes: float = math.inf) -> None:
        self._limit_bytes = limit_bytes
        self._buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()

    def allocate(self, size: int) -> memoryview:
        if size <= self._limit_bytes < size + self._used_bytes():
            gc.collect()  # some buffers may be held only by a traceback's reference cycle
        if self._limit_bytes < math.inf and size + (used := self._used_bytes()) > self._limit_bytes:
            raise OverLimit(
                f"{size / 1e6:,.0f} MB are needed, and {used / 1e6:,.0f} of the peer's memory budget of "
                f"{self._limit_bytes / 1e6:,.0f} MB are in use. Raise --memory of `averager serve`"
            )
        buffer = self._make(size)
        self._buffers[id(buffer)] = buffer
        return buffer.data

    def _make(self, size: int) -> Buffer:
        return np.empty(size, np.uint8)

    def _used_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())


class Recycler(Budget):
    """It has no limit, and keeps the last large buffer for the next round, since the kernel must clear a fresh one."""

    def __init__(self) -> None:
        super().__init__()
        self._spare: deque[Buffer] = deque(maxlen=1)

    def _make(self, size: int) -> Buffer:
        if size < _SMALLEST_RECYCLED_BYTES:
            return super()._make(size)
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) != size:
            memory = super()._make(size)
        weakref.finalize(buffer := memory[:], self._spare.append, memory)
        return buffer


def keep_chunks_in_the_heap() -> None:
    """Until glibc has seen a larger block freed, it returns each chunk's memory to the kernel, and takes it anew."""
    np.empty(_SMALLEST_RECYCLED_BYTES, np.uint8)


class EncodedVector:
    """A range of a round's vector in one buffer. Keeping each chunk as it came would fragment the heap."""

    def __init__(self, start: int, stop: int, dtype: pb.WireDtype, exact_from: int, budget: Budget) -> None:
        """The values from `exact_from` on are float32."""
        middle = min(max(exact_from, start), stop)
        scales_at = (middle - start) // FORMATS[dtype].tile * FORMATS[dtype].value_bytes
        exact_at = encoded_size(middle - start, dtype)
        buffer = budget.allocate(exact_at + encoded_size(stop - middle, pb.DTYPE_FLOAT32))
        self._coded = Encoded(start, dtype, buffer[:scales_at], buffer[scales_at:exact_at])
        self._exact = Encoded(middle, pb.DTYPE_FLOAT32, buffer[exact_at:], buffer[:0])
        self.budget = budget

    def __len__(self) -> int:
        return self._exact.stop - self._coded.offset

    def put(self, chunk: Encoded) -> Encoded:
        """Returns the copy."""
        place = self._cut(chunk.offset, chunk.stop)
        if (place.dtype, place.stop) != (chunk.dtype, chunk.stop):
            name = FORMATS[chunk.dtype].name
            raise ProtocolError(f"values {chunk.offset} to {chunk.stop} came as {name}, which does not fit there")
        memoryview(place.values)[:], memoryview(place.scales)[:] = chunk.values, chunk.scales
        return place

    def chunks(self) -> list[Encoded]:
        ranges = chunk_ranges(self._coded.offset, self._exact.stop, LARGEST_CHUNK, self._exact.offset)
        return [self._cut(start, stop) for start, stop in ranges]

    def read(self, start: int, stop: int) -> torch.Tensor:
        return decode(self._cut(start, stop))

    def encode(self, start: int, stop: int, dtype: pb.WireDtype) -> Encoded:
        chunk = self._cut(start, stop)
        return chunk if chunk.dtype == dtype else encode(decode(chunk), dtype, start)

    def _cut(self, start: int, stop: int) -> Encoded:
        return (self._exact if start >= self._exact.offset else self._coded).cut(start, stop)
