"""How rank 0's replica reads and writes a model that is spread over the ranks."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from averager.compression.compressors.base import Named
from averager.compression.crossing import Pair
from averager.replica.inner import WrappedOptimizers
from averager.replica.placement import Parameters, Placement
from averager_client._optim.team.rank import Rank
from averager_client._optim.team.stand_ins import needs_stand_ins, standing_in
from averager_client._ranks.ranks import Ranks
from averager_client._ranks.shards import is_sharded


class GroupPlacement(Placement):
    """Sharded tensors are gathered and scattered one at a time. The others are broadcast at the end of a call."""

    def __init__(self, wrapped: WrappedOptimizers, ranks: Ranks, own_rank: Rank, *, is_offloaded: bool) -> None:
        super().__init__(is_offloaded=is_offloaded)
        self._wrapped, self._ranks, self._own_rank = wrapped, ranks, own_rank
        self.has_written = False  # since the last broadcast

    def needs_master(self, parameter: torch.Tensor) -> bool:
        return is_sharded(parameter) or super().needs_master(parameter)

    def side_by_side(self, own: Named, models: Named) -> Iterator[Pair]:
        yield from super().side_by_side(own, {name: t for name, t in models.items() if not is_sharded(t)})
        for name, tensor in models.items():
            if is_sharded(tensor):
                whole = self._ranks.instruct(self._own_rank.gather, name, tensor is self._own_rank.gradient_of(name))
                yield from super().side_by_side(own, {name: whole})

    def write(self, own: Named, parameters: Parameters) -> None:
        self.has_written = True
        super().write({name: value for name, value in own.items() if not is_sharded(parameters[name])}, parameters)
        for name, value in own.items():
            if is_sharded(parameters[name]):
                self._ranks.instruct(self._own_rank.scatter, name, whole=value)

    @contextmanager
    def optimizing(self, values: Named, parameters: Parameters) -> Iterator[Parameters]:
        swap = (
            functools.partial(standing_in, self._wrapped) if needs_stand_ins(values, parameters) else super().optimizing
        )
        with swap(values, parameters) as seen:
            yield seen
