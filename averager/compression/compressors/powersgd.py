"""PowerSGD with error feedback and a warm start (Vogels, Karimireddy and Jaggi, 2019).

For each gradient G seen as an m × n matrix, with weight w, error buffer E and the basis B of the last result:

    M = G + E/w        P = mean(M·B)        U = orthonormal(P)        Q = mean(Mᵀ·U)        mean(G) ≈ U·Qᵀ

and on commit only, E = w·(M − U·Uᵀ·M) and B = orthonormal(Q). The means are weighted, and taken by the swarm.

E is the trainer's own residual: subtracting the swarm's mean instead would let it grow without bound on uneven
data. It is stored divided by the weight that made it, so that no weight can overflow it.
"""

import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from averager.compression.compressors.base import Compressor, CompressorState, Means, Named, Payload
from averager.compression.finite import require_finite
from averager.compression.vectors import TensorVector, saturate
from averager.errors import NonFiniteError
from averager.wire import pb
from averager.wire.vector import padded

_P, _Q = range(2)  # the phases
_SMALLEST_BATCH = 2**20  # values. A batch may always be as large as the largest matrix.
_BAND = 2**18  # values
_LARGEST_ERROR = 1e32  # leaves room for products in float32, so that no gradient can poison E
_PERTURBATION = 1e-8  # far above float64's rounding, and below float32's


def as_matrix(shape: Sequence[int], rank: int) -> tuple[int, int] | None:
    """None for what travels dense: vectors, and matrices that their factors would not even halve."""
    m, n = (shape[0], math.prod(shape[1:])) if len(shape) >= 2 else (0, 0)
    return (m, n) if 0 < 2 * (padded(m * rank) + padded(n * rank)) <= m * n else None


class PowerSgd(Compressor):
    """The first phase carries P. The second carries Q, and then all that travels dense."""

    phases = 2

    def __init__(self, payload: Payload, weight: float, rank: int, state: CompressorState) -> None:
        self._payload, self._weight, self._rank, self._state = payload, weight, rank, state
        self._matrices = {name: size for name, t in payload.tensors.items() if (size := as_matrix(t.shape, rank))}
        self._batches = self._group()
        self._scratch: dict[torch.device, torch.Tensor] = {}
        self._u: dict[str, torch.Tensor] = {}
        self._own_q: dict[str, torch.Tensor] = {}
        for kept in (state.errors, state.bases):
            kept.update({name: value.to(payload.tensors[name].device) for name, value in kept.items()})

    def kinds(self, name: str) -> list[pb.Kind.ValueType]:
        return [pb.KIND_POWERSGD_P, pb.KIND_POWERSGD_Q] if name in self._matrices else [pb.KIND_DENSE]

    def vector(self, means: Means) -> TensorVector:
        dense = self._dense_part(self._payload)
        if self._weight and not means:  # a matrix that is not finite shows in its P, which saves a pass over it
            require_finite(dense)
        factors = self._q_factors(means) if means else self._p_factors()
        try:
            require_finite(factors, "PowerSGD's product with tensor")
        except NonFiniteError:
            require_finite(self._payload.tensors)  # the likelier cause, and the clearer message
            raise
        return TensorVector([*factors.values(), *(dense.values() if means else ())])

    def lengths(self) -> list[int]:
        last = [*self._zeros(_Q).values(), *self._dense_part(self._payload).values()]
        return [len(TensorVector(self._zeros(_P).values())), len(TensorVector(last))]

    def correction(self) -> Callable[[], None] | None:
        """The part of E that lies along U has been delivered, and must not go twice."""
        pairs = [(error, self._u[name]) for name, error in self._state.errors.items() if self._weight]
        return functools.partial(_remove_projections, pairs) if pairs else None

    def commit(self, means: Means, unapplied: Container[str], shrink: float) -> CompressorState:
        """Clipping shrinks the error too. Otherwise one huge gradient would be sent again in every round."""
        state, mean_q = self._state, self._decode(means, _Q)
        for batch in self._batches:
            bases = orthonormalise(_stack(mean_q, batch)).to(self._device(batch))
            state.bases.update(zip(batch, bases, strict=True))
            if not self._weight:
                continue
            is_huge = _stack(self._own_q, batch).abs().max() > _LARGEST_ERROR
            for name in batch:
                self._keep_residual(name, applied=name not in unapplied)
                if shrink < 1:
                    state.errors[name].mul_(shrink)
                if is_huge:
                    state.errors[name].clamp_(-_LARGEST_ERROR, _LARGEST_ERROR)
        state.weight = self._weight or state.weight
        self._payload = Payload({})  # which may hold large copies
        return state

    def expand(self, means: Means, into: Payload) -> None:
        if not self._u:
            self._q_factors(means)
        mean_q = self._zeros(_Q)
        TensorVector([*mean_q.values(), *self._dense_part(into).values()]).write(means[_Q])
        for name, u in self._u.items():
            tensor, q = into.tensors[name], mean_q[name].to(u.device)
            if tensor.dtype == torch.float32 and tensor.is_contiguous():
                for rows, u_rows in _bands(tensor.view(self._matrices[name]), u):
                    torch.mm(u_rows, q.T, out=rows)
            else:
                tensor.copy_(torch.mm(u, q.T, out=self._workspace([name], u.device)[0]).view(tensor.shape))
                saturate([tensor])
        self._scratch.clear()

    def _p_factors(self) -> dict[str, torch.Tensor]:
        factors = self._zeros(_P)
        for batch in self._batches if self._weight else ():
            bases = self._bases(batch).mT.contiguous().mT  # with its columns contiguous, BLAS is twice as fast
            factors.update(zip(batch, _product(self._corrected(batch), bases), strict=True))
        return factors

    def _q_factors(self, means: Means) -> dict[str, torch.Tensor]:
        mean_p, self._own_q = self._decode(means, _P), self._zeros(_Q)
        for batch in self._batches:
            u = orthonormalise(_stack(mean_p, batch)).to(self._device(batch))
            self._u.update(zip(batch, u, strict=True))
            if self._weight:
                # (Uᵀ·M)ᵀ reads M along its rows, which is several times faster than Mᵀ·U.
                self._own_q.update(zip(batch, _product(u.mT, self._corrected(batch)).mT, strict=True))
        return dict(self._own_q)

    def _zeros(self, phase: int) -> dict[str, torch.Tensor]:
        """On the CPU, in the shape of every P or every Q, in the tensors' order."""
        shapes = {name: (size[phase], self._rank) for name, size in self._matrices.items()}
        return {name: torch.zeros(shape, dtype=torch.float32, device="cpu") for name, shape in shapes.items()}

    def _decode(self, means: Means, phase: int) -> Named:
        """The factors at the start of a phase's mean."""
        vector = TensorVector((factors := self._zeros(phase)).values())
        vector.write(chunk.cut(chunk.offset, len(vector)) for chunk in means[phase] if chunk.offset < len(vector))
        return factors

    def _dense_part(self, payload: Payload) -> Named:
        return {name: tensor for name, tensor in payload.everything.items() if name not in self._matrices}

    def _corrected(self, batch: Sequence[str]) -> torch.Tensor:
        """M for a batch. It is built anew each time, since keeping it would cost a second error buffer."""
        corrected = self._workspace(batch, self._device(batch))
        for name, matrix in zip(batch, corrected, strict=True):
            gradient, error = self._payload.tensors[name], self._state.errors.get(name)
            if error is None:
                matrix.view(gradient.shape).copy_(gradient)
            else:
                self._add_error(gradient, error, out=matrix)
        return corrected

    def _keep_residual(self, name: str, *, applied: bool) -> None:
        gradient, errors = self._payload.tensors[name], self._state.errors
        if name not in errors:
            errors[name] = torch.zeros(self._matrices[name], dtype=torch.float32, device=gradient.device)
        for error_rows, gradient_rows, u_rows in _bands(errors[name], gradient, self._u[name]):
            self._add_error(gradient_rows, error_rows, out=error_rows)
            if applied:
                error_rows.addmm_(u_rows, self._own_q[name].T, alpha=-1)

    def _add_error(self, gradient: torch.Tensor, error: torch.Tensor, *, out: torch.Tensor) -> None:
        ratio = self._state.weight / self._weight
        torch.add(gradient.float(), error.view(gradient.shape), alpha=ratio, out=out.view(gradient.shape))

    def _bases(self, batch: Sequence[str]) -> torch.Tensor:
        if batch[0] in self._state.bases:
            return _stack(self._state.bases, batch)
        zeros = torch.zeros(len(batch), self._matrices[batch[0]][1], self._rank, dtype=torch.float32, device="cpu")
        return orthonormalise(zeros).to(self._device(batch))

    def _workspace(self, batch: Sequence[str], device: torch.device) -> torch.Tensor:
        m, n = self._matrices[batch[0]]
        if device not in self._scratch:
            largest = max(len(batch) * math.prod(self._matrices[batch[0]]) for batch in self._batches)
            self._scratch[device] = torch.empty(largest, dtype=torch.float32, device=device)
        return self._scratch[device][: len(batch) * m * n].view(len(batch), m, n)

    def _device(self, batch: Sequence[str]) -> torch.device:
        return self._payload.tensors[batch[0]].device

    def _group(self) -> list[list[str]]:
        """Batches of matrices with one shape and device."""
        alike: dict[tuple[int, int, torch.device], list[str]] = {}
        for name, (m, n) in self._matrices.items():
            alike.setdefault((m, n, self._payload.tensors[name].device), []).append(name)
        limit = max([_SMALLEST_BATCH, *(m * n for m, n, _ in alike)])
        sized = [(names, limit // (m * n)) for (m, n, _), names in alike.items()]
        return [names[first : first + size] for names, size in sized for first in range(0, len(names), size)]


def orthonormalise(factors: torch.Tensor) -> torch.Tensor:
    """Orthonormal columns that span each matrix of a batch, the same to rounding on any machine.

    Where columns are dependent or zero, rounding would choose the missing directions, and differently on each
    BLAS. A fixed perturbation chooses them instead. Householder QR stays accurate there; Gram–Schmidt does not.
    """
    # Transposed, each column is contiguous, which suits both the norms and LAPACK.
    columns = factors.mT.to("cpu", torch.float64, memory_format=torch.contiguous_format, copy=True)
    columns /= torch.linalg.vector_norm(columns, dim=-1, keepdim=True).clamp_(min=1e-300)
    q, r = torch.linalg.qr(columns.add_(_perturbation(*factors.shape[-2:])).mT)
    signs = torch.ones_like(r[..., 0]).copysign_(r.diagonal(dim1=-2, dim2=-1))
    basis: torch.Tensor = q.mul_(signs.unsqueeze(-2))
    return basis.to(torch.float32, memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=256)
def _perturbation(rows: int, columns: int) -> torch.Tensor:
    """It is returned transposed."""
    noise = np.random.RandomState(0).uniform(-1, 1, (rows, columns))  # NumPy keeps this generator's stream fixed
    return torch.from_numpy(noise * (_PERTURBATION / math.sqrt(rows))).T.contiguous()


def _remove_projections(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for error, u in pairs:
        error.addmm_(u, _product(u.T[None], error[None])[0], alpha=-1)


def _bands(matrix: torch.Tensor, *alike: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """The same few rows of each tensor at a time, so that on a CPU a second pass finds them in cache."""
    rows = max(_BAND // matrix.shape[1], 1) if matrix.is_cpu else len(matrix)
    return zip(*(torch.split(tensor, rows) for tensor in (matrix, *alike)), strict=True)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    # Autocast leaves a product alone if it is told where the result goes.
    return torch.bmm(left, right, out=left.new_empty(len(left), left.shape[1], right.shape[2]))


def _stack(tensors: Mapping[str, torch.Tensor], names: Sequence[str]) -> torch.Tensor:
    return torch.stack([tensors[name] for name in names])
