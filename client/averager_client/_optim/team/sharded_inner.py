"""DiLoCo's inner optimizer under FSDP2. Each rank steps its own shards, and keeps their state."""

from collections.abc import Mapping
from typing import Any

import torch

from averager.errors import ConfigError
from averager.replica.documents import plain_copy
from averager.replica.inner import InnerOptimizer, WrappedOptimizers
from averager.replica.weights import Weights
from averager_client._optim.team.rank import Rank
from averager_client._ranks.ranks import Ranks
from averager_client._ranks.shards import is_sharded


class ShardedInner(InnerOptimizer):
    """A donor cannot gather the state in the background, so it sends none. It is this trainer's own in any case."""

    def __init__(self, wrapped: WrappedOptimizers, weights: Weights, ranks: Ranks, own_rank: Rank) -> None:
        if not wrapped.is_from_torch:
            raise ConfigError(f"Under FSDP2, DiLoCo needs an inner optimizer from torch.optim, found {wrapped.name}.")
        super().__init__(wrapped, weights)
        self._ranks, self._own_rank = ranks, own_rank

    def step(self, gradients: Mapping[str, torch.Tensor]) -> None:
        self._ranks.instruct(self._own_rank.step_shards)

    def state(self) -> dict[str, Any]:
        return {}

    def read_states(self) -> list[dict[str, Any]]:
        return [part.read(self._naming({}), with_state=False) for part in self.wrapped.states]

    def snapshot(self, *, copy: bool = True) -> dict[str, Any]:
        snapshot = super().snapshot(copy=copy)
        if not (self._ranks.is_open and self._ranks.is_instructing(self._own_rank)):
            return snapshot | {"without_state": True}
        entries = super().state().items()
        return snapshot | {"state": {n: {k: self._whole(n, k, v) for k, v in entry.items()} for n, entry in entries}}

    def restore(self, snapshot: Mapping[str, Any], saved_dtypes: Mapping[str, torch.dtype]) -> None:
        super().restore({**snapshot, "without_state": True}, saved_dtypes)
        if snapshot.get("without_state"):
            return
        instruct, parameters = self._ranks.instruct, self._weights.parameters
        entries = {name: entry for name, entry in snapshot["state"].items() if name in parameters}
        instruct(
            self._own_rank.replace_state, {n: {k: v for k, v in e.items() if _is_scalar(v)} for n, e in entries.items()}
        )
        for name, entry in entries.items():
            for key in (key for key in entry if not _is_scalar(entry[key])):
                form = entry[key].to("meta", parameters[name].dtype)
                instruct(self._own_rank.scatter_state, name, key, form, whole=entry[key])

    def _whole(self, name: str, key: str, value: Any) -> Any:
        whole = plain_copy(self._ranks.instruct(self._own_rank.gather_state, name, key) if is_sharded(value) else value)
        return whole.float() if torch.is_tensor(whole) and whole.element_size() < 4 else whole


def _is_scalar(value: Any) -> bool:
    return not (torch.is_tensor(value) and value.dim())
