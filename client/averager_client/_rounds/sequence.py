"""The rounds of one key at one trainer: what travels, and what is kept from one round to the next."""

import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch

from averager import limits
from averager.compression.chunks import Encoded
from averager.compression.compressors.powersgd import Factorisation, Memory, Shape, as_matrix
from averager.compression.setting import Compression
from averager.compression.vectors import TensorVector
from averager.errors import MismatchError, NonFiniteError, ProtocolError, StartAgain, TensorError
from averager.peer.rounds import Mean
from averager.wire import pb
from averager.wire.clipping import shrink_of
from averager.wire.manifests import digest_of, excess_of, first_difference
from averager_client._link.background import uninterrupted
from averager_client._rounds.contribution import Call
from averager_client._rounds.inputs import SOURCE_DTYPES, require_finite

Named = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Load:
    """What a round carries. The `exact` tensors bypass the codec."""

    tensors: Named
    exact: Named = field(default_factory=dict)

    def vector(self, q_factors: Named) -> TensorVector:
        """The round's last phase: any Q factors, then all that travels dense."""
        dense = [tensor for name, tensor in self.tensors.items() if name not in q_factors]
        return TensorVector([*q_factors.values(), *dense, *self.exact.values()])

    @property
    def exact_values(self) -> int:
        return len(TensorVector(list(self.exact.values())))


@dataclass(frozen=True)
class Outcome:
    """A committed round, still encoded. Any trainer with the same shapes and rank can decode it."""

    plan: pb.Plan
    p_chunks: Collection[Encoded]
    chunks: Collection[Encoded]

    def require_fit(self, load: Load, rank: int) -> None:
        """For one that comes from another trainer, before anything is written."""
        blank = Factorisation(Memory({}), load.tensors if rank else {}, 0.0, rank).blank
        for chunks, vector in (
            (self.p_chunks, TensorVector([*blank(side=0).values()])),
            (self.chunks, load.vector(blank(side=1))),
        ):
            if [0, *(chunk.stop for chunk in chunks)] != [*(chunk.offset for chunk in chunks), len(vector)]:
                raise ProtocolError("a step's chunks do not cover this model")

    def write(self, load: Load, rank: int, factorisation: Factorisation | None = None) -> None:
        """`factorisation` is the one that took part, if any: it has U already."""
        if not self.p_chunks:
            load.vector({}).write(self.chunks)
            return
        if factorisation is None:
            factorisation = Factorisation(Memory({}), load.tensors, 0.0, rank)
            factorisation.q_factors(_decode_factors(self.p_chunks, factorisation.blank(side=0)))
        mean_q = factorisation.blank(side=1)
        load.vector(mean_q).write(self.chunks)
        factorisation.write(mean_q, load.tensors)


class KeyRounds:
    def __init__(self, compression: Compression) -> None:
        self.in_flight = threading.Lock()
        self.last_round = 0
        self.memory: Memory | None = None
        self.memory_lock = threading.Lock()  # so that a checkpoint never sees half a commit
        self._compression = compression
        self._is_loaded = False
        self._layout: list[tuple[str, torch.Size, torch.dtype]] = []
        self._manifest: list[pb.TensorSpec] = []
        self._digest = b""
        self._factored: set[str] = set()
        self._unsettled: tuple[int, Named] | None = None  # a serial that may have delivered part of E, and its U

    def restore(self, memory: Memory | None) -> None:
        self.memory, self._is_loaded, self._unsettled = memory, memory is not None, None

    def run(self, call: Call, load: Load) -> tuple[Outcome, Callable[[], None], Callable[[Load], None]]:
        """Takes part in one round. Returns it, and the functions that commit this state and that write its mean."""
        call.offer.digest = self.describe(load)
        factorisation = None
        try:
            memory = self._memory_for(load.tensors)
            if call.offer.weight:  # a matrix that is not finite shows in its P, which saves a pass over it
                require_finite({n: t for n, t in {**load.tensors, **load.exact}.items() if n not in self._factored})
            if self._factored:
                self._settle(call)
                factorisation = Factorisation(memory, load.tensors, call.offer.weight, self._compression.rank)
                outcome = self._reduce_factors(call, factorisation, load, sends_error=memory is self.memory)
            else:
                mean = call.reduce(self._manifest, load.vector({}), pb.Offer(exact_values=load.exact_values))
                outcome = Outcome(mean.plan, (), mean.chunks)
        except NonFiniteError:
            call.skip()
            raise
        finally:
            call.withdraw()
        uncommitted = [(factorisation, load)] if factorisation else []

        def commit() -> None:
            while uncommitted:
                self._commit(memory, outcome, shrink_of(outcome.plan, call.trainer), *uncommitted.pop())

        def write(into: Load) -> None:
            commit()
            outcome.write(into, self._compression.rank, factorisation)

        return outcome, commit, write

    def describe(self, load: Load) -> bytes:
        """Brings the manifest up to date, and returns its digest."""
        layout = [(name, tensor.shape, tensor.dtype) for name, tensor in {**load.tensors, **load.exact}.items()]
        if layout != self._layout:
            _require_within_limits(layout)
            rank = self._compression.rank
            self._factored = {name for name, t in load.tensors.items() if rank and as_matrix(tuple(t.shape), rank)}
            self._manifest = [spec for entry in layout for spec in self._specs(*entry, exact=entry[0] in load.exact)]
            self._layout, self._digest = layout, digest_of(self._manifest)
        return self._digest

    def _specs(self, name: str, shape: torch.Size, dtype: torch.dtype, *, exact: bool) -> list[pb.TensorSpec]:
        wire_dtype = pb.DTYPE_FLOAT32 if exact else self._compression.wire_dtype
        factored = name in self._factored
        return [
            pb.TensorSpec(
                name=name,
                shape=shape,
                source_dtype=SOURCE_DTYPES[dtype],
                wire_dtype=wire_dtype,
                kind=kind,
                rank=self._compression.rank if factored else 0,
            )
            for kind in ((pb.KIND_POWERSGD_P, pb.KIND_POWERSGD_Q) if factored else (pb.KIND_DENSE,))
        ]

    def _reduce_factors(self, call: Call, factorisation: Factorisation, load: Load, sends_error: bool) -> Outcome:
        own_p = _finite(factorisation.p_factors(), load)
        while True:
            first = call.reduce(self._manifest, TensorVector(list(own_p.values())), pb.Offer(phase=pb.PHASE_P))
            own_q = _finite(factorisation.q_factors(_decode_factors(first.chunks, factorisation.blank(side=0))), load)
            offer = pb.Offer(phase=pb.PHASE_Q, basis=first.plan.attempt, exact_values=load.exact_values)
            self._unsettled = (call.offer.serial, factorisation.u) if sends_error and call.offer.weight else None
            try:
                last: Mean = call.reduce(self._manifest, load.vector(own_q), offer)
            except StartAgain:
                call.offer.failures += 1
                continue
            return Outcome(last.plan, first.chunks, last.chunks)

    def _commit(
        self, memory: Memory, outcome: Outcome, shrink: float, factorisation: Factorisation, load: Load
    ) -> None:
        mean_q = _decode_factors(outcome.chunks, factorisation.blank(side=1))
        with self.memory_lock:
            factorisation.commit(mean_q, names_of(outcome.plan.step.unused, load.tensors), shrink)
            self.memory, self._is_loaded, self._unsettled = memory, False, None

    def _settle(self, call: Call) -> None:
        if self._unsettled is None:
            return
        serial, u = self._unsettled
        if call.settle(serial) and self.memory:
            with self.memory_lock, uninterrupted():
                self.memory.forget_sent(u)
        self._unsettled = None

    def _memory_for(self, tensors: Named) -> Memory:
        if not self._compression.rank:
            return Memory({})
        shapes = shapes_of(tensors)
        if self.memory is not None and self.memory.shapes == shapes:
            return self.memory
        if self.memory is not None and self._is_loaded:
            require_same_model(self.memory.shapes, shapes)
        return Memory(shapes)


def shapes_of(tensors: Named) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def require_same_model(saved: Mapping[str, Shape], current: Mapping[str, Shape]) -> None:
    if saved != current:
        there, here = ([pb.TensorSpec(name=n, shape=s) for n, s in shapes.items()] for shapes in (saved, current))
        raise MismatchError(f"The loaded state is for another model: {first_difference(there, here)}.")


def _require_within_limits(layout: list[tuple[str, torch.Size, torch.dtype]]) -> None:
    if len(layout) > limits.TENSORS:
        raise TensorError(f"A round may have {limits.TENSORS:,} tensors, found {len(layout):,}. Use several keys.")
    for name, shape, _ in layout:
        if excess := excess_of(name, len(shape)):
            raise TensorError(f"The tensors are past a limit: {excess}.")


def bits_of(chosen: Collection[str], names: Collection[str]) -> bytes:
    bits = sum(1 << index for index, name in enumerate(names) if name in chosen)
    return bits.to_bytes(-(-len(names) // 8), "little")


def names_of(bits: bytes, names: Collection[str]) -> set[str]:
    number = int.from_bytes(bits, "little")
    return {name for index, name in enumerate(names) if number >> index & 1} if number else set()


def _decode_factors(chunks: Collection[Encoded], factors: Named) -> Named:
    """Factors stand at the start of a phase's vector."""
    vector = TensorVector(list(factors.values()))
    vector.write([chunk.before(len(vector)) for chunk in chunks if chunk.offset < len(vector)])
    return factors


def _finite(factors: Named, load: Load) -> Named:
    try:
        require_finite(factors, "PowerSGD's product with tensor")
    except NonFiniteError:
        require_finite(load.tensors)  # the likelier cause, and the clearer message
        raise
    return factors
