"""The team of a process group's ranks."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

import torch

from averager.compression.compressors.base import Named
from averager.errors import ConfigError, PeerError
from averager.replica.inner import InnerOptimizer, WrappedOptimizers
from averager.replica.replica import Replica
from averager.replica.weights import Weights
from averager_client._optim.team.logbook import Logbook
from averager_client._optim.team.placement import GroupPlacement
from averager_client._optim.team.rank import Rank
from averager_client._optim.team.sharded_inner import ShardedInner
from averager_client._optim.team.stand_ins import needs_stand_ins, require_replaceable
from averager_client._optim.team.team import Batch, Progress, Report, Team, batch_of, gradients_of
from averager_client._ranks.ranks import Ranks
from averager_client._ranks.shards import is_sharded, reshard, sharding_modules

logger = logging.getLogger("averager")

T = TypeVar("T")


class Group(Team):
    placement: GroupPlacement

    def __init__(self, model: torch.nn.Module, wrapped: WrappedOptimizers, ranks: Ranks, *, offload: bool) -> None:
        self._sharding = sharding_modules(model)
        reshard(self._sharding)
        self._wrapped, self._ranks, self.logbook = wrapped, ranks, Logbook()
        self._own_rank = Rank(model, wrapped, ranks, self.logbook)
        if len(set(ranks.agree("making an optimizer", self._own_rank.describe))) > 1:
            raise ConfigError("The ranks of this trainer have different models or optimizers.")
        self.rank, self.size, self.is_sharded = ranks.rank, ranks.size, bool(self._sharding)
        self.placement = GroupPlacement(wrapped, ranks, self._own_rank, is_offloaded=offload or self.is_sharded)
        self._shared_buffers: tuple[bytes, bool] | None = None  # the history and the view whose buffers the others have
        self._restoration: object = None  # the one whose constant buffers they have
        self._has_warned = False

    @property
    def heard(self) -> Progress | None:  # type: ignore[override]
        return self._own_rank.progress if self.rank else None

    @property
    def can_gather(self) -> bool:
        return not self.is_sharded or (self._ranks.is_open and self._ranks.is_instructing(self._own_rank))

    def agree(self, topic: str, compute: Callable[[], T], *, is_leaving: bool = False) -> list[T]:
        return self._ranks.agree(topic, compute, is_leaving=is_leaving)

    def delegate(self, topic: str, call: Callable[[], None], report: Report) -> None:
        def call_and_share() -> None:
            try:
                call()
            finally:
                with suppress(PeerError):  # the end of the call raises it again, unless there is a better error
                    self._share(*report())

        reshard(self._sharding)
        self._ranks.delegate(topic, call_and_share, self._own_rank)

    def whole(self, parameters: Named) -> Iterator[torch.Tensor]:
        for name, parameter in parameters.items():
            yield self._ranks.instruct(self._own_rank.gather, name, False) if is_sharded(parameter) else parameter

    def inner_optimizer(self, weights: Weights) -> InnerOptimizer:
        if self.is_sharded and not weights.has_masters:
            return ShardedInner(self._wrapped, weights, self._ranks, self._own_rank)
        if self.is_sharded:
            self._take_over_state(weights)
        if needs_stand_ins(weights.values, weights.parameters):
            require_replaceable(self._wrapped, weights.parameters)  # now, before the run has taken a step with it
        return super().inner_optimizer(weights)

    def batch(self, weights: Weights, samples: list[int]) -> Batch:
        findings, is_plain_mean = self._ranks.instruct(
            self._own_rank.combine_gradients, list(weights.parameters), samples
        )
        if any(finding.flaw for finding in findings):
            self._shared_buffers = None  # its forward pass may have poisoned the others' buffers too
        batch = batch_of(gradients_of(weights), findings, samples)
        if self.is_sharded and not batch.gradients:
            raise ConfigError(
                "No gradient has reached the shards. Call step() only after a synchronised backward pass."
            )
        if is_plain_mean and len(set(samples)) > 1 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The ranks' batches have %s samples, but their gradients were averaged as if they were equal. Scale "
                "each rank's loss to make up for that or, under DDP, call backward() and step() inside no_sync().",
                samples,
            )
        return batch

    def _take_over_state(self, weights: Weights) -> None:
        """Rank 0 takes all steps, so it needs the whole of any state that the optimizers have made already."""
        instruct, own_rank = self._ranks.instruct, self._own_rank
        for name, entry in self._wrapped.state_by_name(weights.parameters).items():
            entry |= {key: instruct(own_rank.gather_state, name, key).cpu() for key in entry if is_sharded(entry[key])}

    def _share(self, progress: Progress, replica: Replica | None) -> None:
        instruct, own_rank, schedule = self._ranks.instruct, self._own_rank, self._wrapped.schedule
        if replica:
            self._share_model(replica, (replica.history.id, progress.shows_shared))
        instruct(own_rank.hear, progress, self._wrapped.hyperparameters(), schedule.snapshot(), schedule.position)

    def _share_model(self, replica: Replica, view: tuple[bytes, bool]) -> None:
        instruct, own_rank, is_new = self._ranks.instruct, self._own_rank, replica.restoration is not self._restoration
        if is_new or self.placement.has_written:
            instruct(own_rank.share_weights, [n for n, p in replica.weights.parameters.items() if not is_sharded(p)])
        if is_new or self._shared_buffers != view:
            buffers = replica.buffers.live(with_constants=is_new)
            instruct(own_rank.share_buffers, {name: buffer.to("meta") for name, buffer in buffers.items()})
        self.placement.has_written, self._shared_buffers = False, view
        self._restoration = replica.restoration
