"""What an optimizer needs of its processes. This is the team of one, where there is nothing to agree on."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import torch

from averager.compression.compressors.base import Named
from averager.compression.finite import require_finite
from averager.errors import NonFiniteError
from averager.replica.inner import InnerOptimizer, WrappedOptimizers
from averager.replica.placement import Placement
from averager.replica.replica import Replica
from averager.replica.weights import Weights
from averager.wire import pb
from averager_client._optim.team.logbook import Logbook
from averager_client._rounds.results import RoundResult

T = TypeVar("T")


class Progress(NamedTuple):
    """What an optimizer shows of itself, which is the same on every rank."""

    step: int = 0
    samples: int = 0
    last_result: RoundResult | None = None
    is_evaluating: bool = False
    shows_shared: bool = False  # the script is inside `shared_weights()`
    metrics: Mapping[str, float] = {}


class Batch(NamedTuple):
    gradients: Named
    metrics: list[pb.Metric]


class Finding(NamedTuple):
    """Of one process's part of a batch."""

    flaw: str  # why the batch must be dropped, if it must
    logged: dict[str, float]


Report = Callable[[], tuple[Progress, Replica | None]]


class Team:
    rank, size = 0, 1
    is_sharded = False
    heard: Progress | None = None  # from rank 0, on the others

    def __init__(self, wrapped: WrappedOptimizers, *, offload: bool) -> None:
        self._wrapped, self.placement = wrapped, Placement(is_offloaded=offload)
        self.logbook = Logbook()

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

    def batch(self, weights: Weights, samples: list[int]) -> Batch:
        """The one that has these samples on each rank. Raises `NonFiniteError` if it must be dropped."""
        gradients = gradients_of(weights)
        return batch_of(gradients, [examine(gradients, self.logbook)], samples)


def gradients_of(weights: Weights) -> Named:
    return {name: p.grad for name, p in weights.parameters.items() if p.grad is not None}


def examine(gradients: Named, logbook: Logbook) -> Finding:
    """The check waits for the gradients' devices anyway, so the logged values cross along with it."""
    values = {name: g.coalesce().values() if g.layout == torch.sparse_coo else g for name, g in gradients.items()}
    means = logbook.means(awaited={tensor.device for tensor in values.values() if tensor.numel()})
    try:
        require_finite(values, "the gradient of")
    except NonFiniteError as error:
        return Finding(str(error).partition(", and")[0], {})
    return Finding("", {name: float(mean) for name, mean in means.items()})


def batch_of(gradients: Named, findings: list[Finding], samples: list[int]) -> Batch:
    if flaw := max(finding.flaw for finding in findings):
        raise NonFiniteError(flaw)
    metrics = [
        pb.Metric(name=name, mean=mean, samples=count)
        for finding, count in zip(findings, samples, strict=True)
        for name, mean in finding.logged.items()
    ]
    return Batch(gradients, metrics)
