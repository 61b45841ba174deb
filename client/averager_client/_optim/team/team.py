"""What an optimizer needs of its processes. This is the team of one, where there is nothing to agree on."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch

from averager.compression.compressors.base import Named
from averager.compression.finite import require_finite
from averager.errors import NonFiniteError
from averager.replica.inner import InnerOptimizer, WrappedOptimizers
from averager.replica.placement import Placement
from averager.replica.replica import Replica
from averager.replica.weights import Weights
from averager_client._rounds.results import RoundResult

T = TypeVar("T")


class Progress(NamedTuple):
    """What an optimizer shows of itself, which is the same on every rank."""

    step: int = 0
    samples: int = 0
    last_result: RoundResult | None = None
    is_evaluating: bool = False
    shows_shared: bool = False  # the script is inside `shared_weights()`


Report = Callable[[], tuple[Progress, Replica | None]]


class Team:
    rank, size = 0, 1
    is_sharded = False
    heard: Progress | None = None  # from rank 0, on the others

    def __init__(self, wrapped: WrappedOptimizers, *, offload: bool) -> None:
        self._wrapped, self.placement = wrapped, Placement(is_offloaded=offload)

    @property
    def can_gather(self) -> bool:
        """Whether this thread can read all of the model and of the inner optimizer just now."""
        return True

    def agree(self, topic: str, compute: Callable[[], T], *, is_leaving: bool = False) -> list[T]:
        """Every rank computes a value, and gets them all. If one raises, all do."""
        return [compute()]

    def delegate(self, topic: str, call: Callable[[], None], report: Report) -> None:
        """Rank 0 makes the call. All get its error, if any, and then hold the model and progress that it reports."""
        call()

    def whole(self, parameters: Named) -> Iterable[torch.Tensor]:
        """Each one's values, one at a time."""
        return parameters.values()

    def inner_optimizer(self, weights: Weights) -> InnerOptimizer:
        return InnerOptimizer(self._wrapped, weights)

    def gradients(self, weights: Weights, samples: list[int]) -> Named:
        """Of the batch that has these samples on each rank. Raises `NonFiniteError` if it must be dropped."""
        gradients = {name: p.grad for name, p in weights.parameters.items() if p.grad is not None}
        if flaw := flaw_in(gradients):
            raise NonFiniteError(flaw)
        return gradients


def flaw_in(gradients: Named) -> str:
    try:
        values = {name: g.coalesce().values() if g.layout == torch.sparse_coo else g for name, g in gradients.items()}
        require_finite(values, "the gradient of")
    except NonFiniteError as error:
        return str(error).partition(", and")[0]
    return ""
