"""What a compressor must do. One is made for each round, and what outlasts the round is in a `CompressorState`."""

import abc
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from averager.compression.chunks import Encoded
from averager.compression.devices import is_confined
from averager.compression.vectors import Source
from averager.wire import pb

Named = Mapping[str, torch.Tensor]
Shape = tuple[int, ...]
Means = Sequence[Sequence[Encoded]]  # the chunks of each phase so far

LARGEST_ERROR = 1e32  # leaves room for sums and products in float32, so that no gradient can poison an error buffer


@dataclass(frozen=True)
class Payload:
    """What a round carries. The `exact` tensors bypass the compressor and the codec."""

    tensors: Named
    exact: Named = field(default_factory=dict)

    @property
    def everything(self) -> Named:
        return {**self.tensors, **self.exact}

    def bits_of(self, chosen: Container[str]) -> bytes:
        """A set of tensors as `Step.unused` holds it."""
        bits = [name in chosen for name in (*self.tensors, *self.exact)]
        return np.packbits(np.array(bits, bool), bitorder="little").tobytes()

    def names_in(self, bits: bytes) -> set[str]:
        chosen = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
        return set(itertools.compress((*self.tensors, *self.exact), chosen))


@dataclass
class CompressorState:
    """What one trainer keeps from one round of a key to the next."""

    shapes: dict[str, Shape]  # a round may carry only some of these tensors
    weight: float = 1.0  # of the last contribution
    errors: dict[str, torch.Tensor] = field(default_factory=dict)  # what has not been sent yet
    bases: dict[str, torch.Tensor] = field(default_factory=dict)  # where the next factorisation starts, on the host
    earlier_weights: dict[str, float] = field(default_factory=dict)  # of the tensors that the last one did not carry

    def move_errors_to(self, tensors: Named) -> None:
        self.errors.update({n: self.errors[n].to(tensor.device) for n, tensor in tensors.items() if n in self.errors})

    def leave_confined_devices(self) -> None:
        """Before a round on another thread, whose tensors are copies on the host."""
        self.errors.update({name: error.cpu() for name, error in self.errors.items() if is_confined(error.device)})


class Compressor(abc.ABC):
    """Only `commit` changes the state, and only `expand` any tensors. So a round that fails leaves no trace."""

    phases: int

    @abc.abstractmethod
    def kinds(self, name: str) -> list[pb.Kind.ValueType]:
        """What stands for a tensor on the wire."""

    @abc.abstractmethod
    def vector(self, means: Means) -> Source:
        """The vector of the phase after these means, which any thread may encode.

        It raises `NonFiniteError` rather than let NaN be sent, and allocates all that `commit` will keep.
        """

    @abc.abstractmethod
    def lengths(self) -> list[int]:
        """Of each phase's vector."""

    @abc.abstractmethod
    def expand(self, means: Means, into: Payload) -> None:
        """Writes the round's result. It needs only the means, so a trainer that took no part can replay them.

        Tensors on the meta device are left out, so the result can also be taken in parts.
        """

    @abc.abstractmethod
    def commit(self, means: Means, unapplied: Container[str], shrink: float) -> CompressorState | None:
        """Updates any state, and returns it.

        The means of the `unapplied` tensors go unused. Clipping scaled this trainer's contribution by `shrink`.
        """

    def correction(self) -> Callable[[], None] | None:
        """What to do to the state if this call raises, and its last phase turns out to have been counted."""
        return None


def shapes_of(tensors: Named) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
