"""Every value travels, in one phase."""

from collections.abc import Container

from averager.compression.compressors.base import Compressor, Means, Payload
from averager.compression.finite import require_finite
from averager.compression.vectors import TensorVector
from averager.wire import pb


class Dense(Compressor):
    phases = 1

    def __init__(self, payload: Payload, weight: float) -> None:
        self._tensors, self._weight = payload.everything, weight

    def kinds(self, name: str) -> list[pb.Kind.ValueType]:
        return [pb.KIND_DENSE]

    def vector(self, means: Means) -> TensorVector:
        require_finite(self._tensors if self._weight else {})
        return TensorVector(self._tensors.values()).for_any_thread()

    def lengths(self) -> list[int]:
        return [len(TensorVector(self._tensors.values()))]

    def commit(self, means: Means, unapplied: Container[str], shrink: float) -> None:
        self._tensors = {}  # which may hold large copies

    def expand(self, means: Means, into: Payload) -> None:
        TensorVector(into.everything.values()).write(means[0])
