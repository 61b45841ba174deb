"""Error feedback, for codecs that leave out so much that it must be sent later.

For a contribution G, with error buffer E and the codec's memory β:

    M = G + β·E        S = codec(M)

and on commit only, E = M − S. A sparse mean may lack some positions of S. There E = M, so the reducer needs no state.
"""

import functools
from collections.abc import Callable, Container, Iterable

import torch

from averager.compression.chunks import Encoded, decode, encode
from averager.compression.compressors.base import LARGEST_ERROR, CompressorState, Means, Named, Payload
from averager.compression.compressors.dense import Dense
from averager.compression.finite import require_finite
from averager.compression.staging import Budget, EncodedVector
from averager.compression.vectors import TensorVector
from averager.wire import pb
from averager.wire.formats import Format
from averager.wire.vector import LARGEST_CHUNK, chunk_ranges

_VALUES_ON_DEVICE = 16 * LARGEST_CHUNK  # are encoded at once, since the host waits for each such piece


class ErrorFeedback(Dense):
    """For a contribution that has weight. It encodes all of S at once, since that is small."""

    def __init__(self, payload: Payload, weight: float, format: Format, state: CompressorState) -> None:
        super().__init__(payload, weight, format.tile)
        self._format, self._state = format, state
        self._errors: Named = {}  # new ones are zeros, which join the state on commit
        self._sent: list[Encoded] = []
        state.move_errors_to(payload.tensors)

    def vector(self, means: Means) -> EncodedVector:
        require_finite(self._payload.everything)
        known = self._state.errors
        self._errors = {n: known[n] if n in known else _zeros_like(t) for n, t in self._payload.tensors.items()}
        values, errors = self._vector_of(self._payload), TensorVector(self._errors.values(), self._tile)
        sent = EncodedVector(0, len(values), self._format.dtype, len(errors), Budget())
        at_once = LARGEST_CHUNK if all(error.is_cpu for error in self._errors.values()) else _VALUES_ON_DEVICE
        for start, stop in chunk_ranges(0, len(errors), at_once, len(errors)):
            sent.put(encode(self._corrected(values, errors, start, stop), self._format.dtype, start))
        for start, stop in chunk_ranges(len(errors), len(values), LARGEST_CHUNK, 0):
            sent.put(values.encode(start, stop, pb.DTYPE_FLOAT32))
        self._sent = [chunk for chunk in sent.chunks() if chunk.offset < len(errors)]
        return sent

    def correction(self) -> Callable[[], None] | None:
        """Where S is not zero it has delivered E, which must not go twice."""
        return functools.partial(_clear_where_sent, TensorVector(self._errors.values(), self._tile), self._sent)

    def commit(self, means: Means, unapplied: Container[str], shrink: float) -> CompressorState:
        """Clipping shrinks the error too. Otherwise one huge contribution would be sent again in every round."""
        values, errors = self._vector_of(self._payload), TensorVector(self._errors.values(), self._tile)
        targets = TensorVector((e.to("meta") if n in unapplied else e for n, e in self._errors.items()), self._tile)
        for sent, mean in zip(self._sent, means[0], strict=False):  # the mean goes on with the exact values
            rest = self._corrected(values, errors, sent.offset, sent.stop)
            delivered = decode(sent, torch.empty_like(rest))
            if self._format.kept:
                delivered.mul_(decode(mean, torch.empty_like(rest)).ne_(0))
            rest.sub_(delivered).mul_(shrink).clamp_(-LARGEST_ERROR, LARGEST_ERROR)
            targets.fill(sent.offset, sent.stop, functools.partial(_copy, rest))
        self._state.errors.update(self._errors)
        super().commit(means, unapplied, shrink)
        return self._state

    def _corrected(self, values: TensorVector, errors: TensorVector, start: int, stop: int) -> torch.Tensor:
        """A range of M. It is built anew each time, since keeping it would cost a second error buffer."""
        return torch.add(values.read(start, stop), errors.read(start, stop), alpha=self._format.error_memory)


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_zeros(tensor.shape, dtype=torch.float32)


def _copy(values: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return out.copy_(values)


def _clear_where_sent(errors: TensorVector, chunks: Iterable[Encoded]) -> None:
    for sent in chunks:
        before = errors.read(sent.offset, sent.stop)
        rest = decode(sent, torch.empty_like(before)).eq_(0).mul_(before)
        errors.fill(sent.offset, sent.stop, functools.partial(_copy, rest))
