"""The whole tensors go to the codec, in one phase."""

from collections.abc import Container

from averager.compression.compressors.base import Compressor, CompressorState, Means, Payload
from averager.compression.finite import require_finite
from averager.compression.vectors import Source, TensorVector
from averager.wire import pb
from averager.wire.vector import BLOCK


class Dense(Compressor):
    phases = 1

    def __init__(self, payload: Payload, weight: float, tile: int = BLOCK) -> None:
        self._payload, self._weight, self._tile = payload, weight, tile

    def kinds(self, name: str) -> list[pb.Kind.ValueType]:
        return [pb.KIND_DENSE]

    def vector(self, means: Means) -> Source:
        require_finite(self._payload.everything if self._weight else {})
        return self._vector_of(self._payload).for_any_thread()

    def lengths(self) -> list[int]:
        return [len(self._vector_of(self._payload))]

    def commit(self, means: Means, unapplied: Container[str], shrink: float) -> CompressorState | None:
        self._payload = Payload({})  # which may hold large copies
        return None

    def expand(self, means: Means, into: Payload) -> None:
        self._vector_of(into).write(means[0])

    def _vector_of(self, payload: Payload) -> TensorVector:
        return TensorVector(payload.tensors.values(), self._tile, payload.exact.values())
