"""The rounds of one key at one trainer: what travels, and what is kept from one round to the next."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from averager.compression.powersgd import Factorisation, Memory, Shape, as_matrix
from averager.compression.setting import Compression
from averager.compression.vectors import TensorVector
from averager.errors import MismatchError, StartAgain
from averager.peer.rounds import Mean
from averager.swarm.manifests import digest_of, first_difference
from averager.v1 import swarm_pb2
from averager.v1 import tensor_pb2 as pb
from averager_client._background import uninterrupted
from averager_client._call import Call
from averager_client._inputs import SOURCE_DTYPES, require_finite

Named = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Arrival:
    """A committed round whose mean has not been written yet."""

    plan: swarm_pb2.Plan
    write: Callable[[Named], None]


class Sequence:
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
        self._unsettled: tuple[int, Named] | None = None  # a serial that may have delivered part of E, and its U

    def load(self, memory: Memory | None) -> None:
        self.memory, self._is_loaded, self._unsettled = memory, memory is not None, None

    def run(self, call: Call, tensors: Named) -> Arrival:
        self._describe(tensors)
        try:
            if any(spec.kind != pb.KIND_DENSE for spec in self._manifest):
                return self._run_powersgd(call, tensors)
            self._memory_for(tensors)
            mean = call.reduce(self._manifest, self._digest, TensorVector(list(tensors.values())))
            return Arrival(mean.plan, lambda into: TensorVector(list(into.values())).write(mean.chunks))
        finally:
            call.withdraw()

    def _run_powersgd(self, call: Call, tensors: Named) -> Arrival:
        self._settle(call)
        memory = self._memory_for(tensors)
        factorisation = Factorisation(memory, tensors, call.weight, self._compression.rank)
        sends_error = call.weight > 0 and memory is self.memory
        mean = self._reduce_factors(call, factorisation, tensors, sends_error)
        mean_q = factorisation.blank(side=1)
        factors = TensorVector(list(mean_q.values()))
        factors.write([chunk.cut(0, len(factors)) for chunk in mean.chunks if chunk.offset < len(factors)])
        with self.memory_lock, uninterrupted():
            factorisation.commit(mean_q)
            self.memory, self._is_loaded = memory, False

        def write(into: Named) -> None:
            TensorVector(_second_phase(mean_q, into)).write(mean.chunks)
            factorisation.write(mean_q, into)

        return Arrival(mean.plan, write)

    def _reduce_factors(self, call: Call, factorisation: Factorisation, tensors: Named, sends_error: bool) -> Mean:
        own_p, mean_p = factorisation.p_factors(), factorisation.blank(side=0)
        require_finite(own_p, "PowerSGD's product with tensor")
        while True:
            first = call.reduce(self._manifest, self._digest, TensorVector(list(own_p.values())), swarm_pb2.PHASE_P)
            TensorVector(list(mean_p.values())).write(first.chunks)
            own_q = factorisation.q_factors(mean_p)
            require_finite(own_q, "PowerSGD's product with tensor")
            vector = TensorVector(_second_phase(own_q, tensors))
            self._unsettled = (call.serial, factorisation.u) if sends_error else None
            try:
                mean = call.reduce(self._manifest, self._digest, vector, swarm_pb2.PHASE_Q, first.plan.attempt)
            except StartAgain:
                call.failures += 1
                continue
            self._unsettled = None
            return mean

    def _settle(self, call: Call) -> None:
        if self._unsettled is None:
            return
        serial, u = self._unsettled
        if call.settle(serial) and self.memory:
            with self.memory_lock, uninterrupted():
                self.memory.forget_sent(u)
        self._unsettled = None

    def _memory_for(self, tensors: Named) -> Memory:
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if self.memory is not None and self.memory.shapes == shapes:
            return self.memory
        if self.memory is not None and self._is_loaded:
            require_same_model(self.memory.shapes, shapes)
        return Memory(shapes)

    def _describe(self, tensors: Named) -> None:
        layout = [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]
        if layout == self._layout:
            return
        rank, manifest = self._compression.rank, []
        for name, shape, dtype in layout:
            factored = rank and as_matrix(tuple(shape), rank)
            for kind in (pb.KIND_POWERSGD_P, pb.KIND_POWERSGD_Q) if factored else (pb.KIND_DENSE,):
                spec = pb.TensorSpec(name=name, shape=shape, kind=kind, rank=rank if factored else 0)
                spec.source_dtype, spec.wire_dtype = SOURCE_DTYPES[dtype], self._compression.wire_dtype
                manifest.append(spec)
        self._layout, self._manifest, self._digest = layout, manifest, digest_of(manifest)


def require_same_model(saved: Mapping[str, Shape], current: Mapping[str, Shape]) -> None:
    if saved != current:
        there, here = ([pb.TensorSpec(name=n, shape=s) for n, s in shapes.items()] for shapes in (saved, current))
        raise MismatchError(f"The loaded state is for another model: {first_difference(there, here)}.")


def _second_phase(q_factors: Named, tensors: Named) -> list[torch.Tensor]:
    """The Q factors, and then all that travels dense."""
    return [*q_factors.values(), *(tensor for name, tensor in tensors.items() if name not in q_factors)]
