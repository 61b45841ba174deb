"""PowerSGD with error feedback and a warm start (Vogels, Karimireddy and Jaggi, 2019).

For each gradient G seen as an m × n matrix, with weight w, error buffer E and the basis B of the last result:

    M = G + E/w        P = mean(M·B)        U = orthonormal(P)        Q = mean(Mᵀ·U)        mean(G) ≈ U·Qᵀ

and on commit only, E = w·(M − U·Uᵀ·M) and B = orthonormal(Q). The means are weighted, and taken by the swarm.

E is the trainer's own residual: subtracting the swarm's mean instead would let it grow without bound on uneven
data. It is stored divided by the weight that made it, so that no weight can overflow it.

U and U·Qᵀ must be equal on all trainers, so no float32 matmul computes them: settings such as TF32 would round it.
The other products are each trainer's own.
"""

import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import numpy as np
import torch

from averager.compression.compressors.base import LARGEST_ERROR, Compressor, CompressorState, Means, Named, Payload
from averager.compression.devices import moved
from averager.compression.finite import require_finite
from averager.compression.vectors import TensorVector, saturate
from averager.errors import NonFiniteError
from averager.wire import pb
from averager.wire.vector import padded

_P, _Q = range(2)  # the phases
_SMALLEST_BATCH = 2**20  # values. A batch may always be as large as the largest matrix.
_BAND_ON_CPU = 2**18  # values
_BAND_ON_DEVICE = 2**22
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
        self._first_errors: dict[str, torch.Tensor] = {}  # zeros, which join the state on commit
        self._u: dict[str, torch.Tensor] = {}  # on the host
        self._mean_q: dict[str, torch.Tensor] = {}  # likewise
        self._own_q: dict[str, torch.Tensor] = {}
        state.move_errors_to(payload.tensors)

    def kinds(self, name: str) -> list[pb.Kind.ValueType]:
        return [pb.KIND_POWERSGD_P, pb.KIND_POWERSGD_Q] if name in self._matrices else [pb.KIND_DENSE]

    def vector(self, means: Means) -> TensorVector:
        dense = self._dense_part(self._payload)
        if self._weight and not means:
            require_finite(dense)  # a matrix that is not finite shows in its P, which saves a pass over it
            self._allocate_errors()
        factors = self._q_factors(means) if means else self._p_factors()
        try:
            require_finite(factors, "PowerSGD's product with tensor")
        except NonFiniteError:
            require_finite(self._payload.tensors)  # the likelier cause, and the clearer message
            raise
        return TensorVector([*factors.values(), *(dense.values() if means else ())]).for_any_thread()

    def lengths(self) -> list[int]:
        last = [*self._zeros(_Q).values(), *self._dense_part(self._payload).values()]
        return [len(TensorVector(self._zeros(_P).values())), len(TensorVector(last))]

    def correction(self) -> Callable[[], None] | None:
        """The part of E that lies along U has been delivered, and must not go twice."""
        errors = self._state.errors
        bases = {name: u for name, u in self._u.items() if name in errors}
        return functools.partial(_remove_projections, errors, bases) if bases and self._weight else None

    def commit(self, means: Means, unapplied: Container[str], shrink: float) -> CompressorState:
        """Clipping shrinks the error too. Otherwise one huge gradient would be sent again in every round."""
        self._scratch.clear()  # which leaves room for the factors and bands that are still to be allocated
        state = self._state
        state.bases.update(self._orthonormal(self._decode(means, _Q)))
        if self._weight:
            state.errors.update(self._first_errors)
            for name, u in _beside(self._payload.tensors, self._u).items():
                self._keep_residual(name, u, shrink, applied=name not in unapplied)
            others = state.errors.keys() - self._matrices.keys()
            state.earlier_weights = {name: state.earlier_weights.get(name, state.weight) for name in others}
            state.weight = self._weight
        self._payload = Payload({})  # which may hold large copies
        return state

    def expand(self, means: Means, into: Payload) -> None:
        self._u, dense = self._u or self._orthonormal(self._decode(means, _P)), self._dense_part(into).values()
        if not (self._mean_q and all(tensor.is_meta for tensor in dense)):  # else an earlier part has decoded enough
            self._mean_q = self._zeros(_Q)
            TensorVector([*self._mean_q.values(), *dense]).write(means[_Q])
        wanted = {name: into.tensors[name].device for name in self._matrices if not into.tensors[name].is_meta}
        mean_u, mean_q = moved(self._u, wanted), moved(self._mean_q, wanted)
        for name in wanted:
            _write_product(into.tensors[name], mean_u[name], mean_q[name])

    def _allocate_errors(self) -> None:
        """Before anything is offered, so that a lack of memory cannot fail a call that the round has counted."""
        for name, size in self._matrices.items():
            if name not in self._state.errors and name not in self._first_errors:
                self._first_errors[name] = self._payload.tensors[name].new_zeros(size, dtype=torch.float32)

    def _p_factors(self) -> dict[str, torch.Tensor]:
        factors = self._zeros(_P)
        if self._weight:
            known = {name: basis for name, basis in self._state.bases.items() if name in self._matrices}
            initial = self._orthonormal(self._zeros(_Q)) if len(known) < len(self._matrices) else {}
            bases = _beside(self._payload.tensors, initial | known)
            for batch in self._batches:
                b = _stack(bases, batch).mT.contiguous().mT  # with its columns contiguous, BLAS is twice as fast
                factors.update(zip(batch, _product(self._corrected(batch), b), strict=True))
        return factors

    def _q_factors(self, means: Means) -> dict[str, torch.Tensor]:
        self._u, self._own_q = self._orthonormal(self._decode(means, _P)), self._zeros(_Q)
        if self._weight:
            u = _beside(self._payload.tensors, self._u)
            for batch in self._batches:
                # (Uᵀ·M)ᵀ reads M along its rows, which is several times faster than Mᵀ·U.
                q = _product(_stack(u, batch).mT, self._corrected(batch)).mT
                self._own_q.update(zip(batch, q, strict=True))
        return dict(self._own_q)

    def _orthonormal(self, factors: Named) -> dict[str, torch.Tensor]:
        results: dict[str, torch.Tensor] = {}
        for batch in self._batches:
            results.update(zip(batch, orthonormalise(_stack(factors, batch)), strict=True))
        return results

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
        corrected = self._workspace(batch)
        for name, matrix in zip(batch, corrected, strict=True):
            gradient, error = self._payload.tensors[name], self._state.errors.get(name)
            if error is None:
                matrix.view(gradient.shape).copy_(gradient)
            else:
                self._add_error(name, gradient, error, out=matrix)
        return corrected

    def _keep_residual(self, name: str, u: torch.Tensor, shrink: float, *, applied: bool) -> None:
        for error_rows, gradient_rows, u_rows in _bands(self._state.errors[name], self._payload.tensors[name], u):
            self._add_error(name, gradient_rows, error_rows, out=error_rows)
            if applied:
                error_rows.addmm_(u_rows, self._own_q[name].T, alpha=-1)
            if shrink < 1:
                error_rows.mul_(shrink)
            error_rows.clamp_(-LARGEST_ERROR, LARGEST_ERROR)

    def _add_error(self, name: str, gradient: torch.Tensor, error: torch.Tensor, *, out: torch.Tensor) -> None:
        ratio = self._state.earlier_weights.get(name, self._state.weight) / self._weight
        torch.add(gradient.float(), error.view(gradient.shape), alpha=ratio, out=out.view(gradient.shape))

    def _workspace(self, batch: Sequence[str]) -> torch.Tensor:
        (m, n), device = self._matrices[batch[0]], self._payload.tensors[batch[0]].device
        if device not in self._scratch:
            largest = max(len(batch) * math.prod(self._matrices[batch[0]]) for batch in self._batches)
            self._scratch[device] = torch.empty(largest, dtype=torch.float32, device=device)
        return self._scratch[device][: len(batch) * m * n].view(len(batch), m, n)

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


def _write_product(tensor: torch.Tensor, u: torch.Tensor, q: torch.Tensor) -> None:
    """U·Qᵀ as a sum of outer products, which no matmul setting affects."""
    q_first, *q_rest = q.T.contiguous()
    is_direct = tensor.dtype == torch.float32 and tensor.is_contiguous()
    for rows, u_rows in _bands(tensor, u):
        u_first, *u_rest = u_rows.T.unsqueeze(-1)
        product = torch.mul(u_first, q_first, out=rows.view(len(rows), -1) if is_direct else None)
        for u_column, q_column in zip(u_rest, q_rest, strict=True):
            product.addcmul_(u_column, q_column)
        if not is_direct:
            saturate([rows.copy_(product.view(rows.shape))])


def _remove_projections(errors: Named, bases: Named) -> None:
    for name, u in _beside(errors, bases).items():
        errors[name].addmm_(u, _product(u.T[None], errors[name][None])[0], alpha=-1)


def _beside(tensors: Named, factors: Named) -> dict[str, torch.Tensor]:
    """Each factor on its tensor's device."""
    return moved(factors, {name: tensors[name].device for name in factors})


def _bands(matrix: torch.Tensor, *alike: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """The same few rows of each tensor at a time, so that temporaries are small and a second pass hits the cache."""
    values = _BAND_ON_CPU if matrix.is_cpu else _BAND_ON_DEVICE
    rows = max(values // math.prod(matrix.shape[1:]), 1)
    return zip(*(torch.split(tensor, rows) for tensor in (matrix, *alike)), strict=True)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    # Autocast leaves a product alone if it is told where the result goes.
    return torch.bmm(left, right, out=left.new_empty(len(left), left.shape[1], right.shape[2]))


def _stack(tensors: Mapping[str, torch.Tensor], names: Sequence[str]) -> torch.Tensor:
    return torch.stack([tensors[name] for name in names])
