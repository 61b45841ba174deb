"""What one trainer keeps from one round of a key to the next."""

import threading
from collections.abc import Callable

import torch

from averager import limits
from averager.compression.compressors.base import Compressor, CompressorState, Means, Payload, Shape, shapes_of
from averager.compression.setting import Compression
from averager.errors import TensorError
from averager.wire import pb
from averager.wire.manifests import digest_of, exceeded_limit, require_same_model
from averager.wire.vector import BLOCK
from averager_client._rounds.inputs import SOURCE_DTYPES

Layout = list[tuple[str, torch.Size, torch.dtype]]


class KeyState:
    def __init__(self, compression: Compression) -> None:
        self.in_flight = threading.Lock()
        self.last_round = 0
        self.state: CompressorState | None = None
        self.state_lock = threading.Lock()  # so that a checkpoint never sees half a commit
        self.unsettled: tuple[int, Callable[[], None]] | None = None  # a serial, and the correction if it was counted
        self.whole: dict[str, Shape] | None = None  # all the tensors, if a round may carry only some
        self.manifest: list[pb.TensorSpec] = []
        self.digest = b""
        self._compression = compression
        self._is_loaded = False
        self._layout: Layout = []

    @property
    def is_small(self) -> bool:
        state = self.state
        return not state or (not state.bases and sum(error.numel() for error in state.errors.values()) <= BLOCK)

    def restore(self, state: CompressorState | None) -> None:
        self.state = state if self._compression.has_state else None
        self._is_loaded, self.unsettled = self.state is not None, None

    def clear_errors(self) -> None:
        """Drops what the compressor has not sent yet."""
        with self.state_lock:
            self.unsettled = None
            if self.state:
                self.state.errors.clear()

    def compressor_for(self, payload: Payload, weight: float) -> Compressor:
        """Also brings the manifest up to date. Other shapes start a new state, unless the old one was loaded."""
        state, shapes = self.state, self.whole or shapes_of(payload.tensors)
        if state and state.shapes != shapes:
            if self._is_loaded:
                require_same_model(state.shapes, shapes)
            state = None
        compressor = self._compression.compressor(payload, weight, state or CompressorState(shapes))
        self.describe(payload, compressor)
        return compressor

    def describe(self, payload: Payload, compressor: Compressor) -> None:
        layout = [(name, tensor.shape, tensor.dtype) for name, tensor in payload.everything.items()]
        if layout == self._layout:
            return
        _require_within_limits(layout)
        self.manifest = [
            pb.TensorSpec(
                name=name,
                shape=shape,
                source_dtype=SOURCE_DTYPES[dtype],
                wire_dtype=pb.DTYPE_FLOAT32 if name in payload.exact else self._compression.wire_dtype,
                kind=kind,
                rank=0 if kind == pb.KIND_DENSE else self._compression.rank,
            )
            for name, shape, dtype in layout
            for kind in compressor.kinds(name)
        ]
        self._layout, self.digest = layout, digest_of(self.manifest)

    def commit(self, compressor: Compressor, means: Means, unapplied: set[str], shrink: float) -> None:
        with self.state_lock:
            if state := compressor.commit(means, unapplied, shrink):
                self.state, self._is_loaded, self.unsettled = state, False, None


def _require_within_limits(layout: Layout) -> None:
    if len(layout) > limits.TENSORS:
        raise TensorError(f"A round may have {limits.TENSORS:,} tensors, found {len(layout):,}. Use several keys.")
    for name, shape, _ in layout:
        if excess := exceeded_limit(name, len(shape)):
            raise TensorError(f"The tensors are past a limit: {excess}.")
