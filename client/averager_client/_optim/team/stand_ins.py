"""Has optimizers work on master weights without touching the model's parameters.

One process swaps the masters into the parameters. That would cut off DDP's hooks, and a shard cannot hold a whole.
"""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from averager.compression.compressors.base import Named
from averager.errors import ConfigError
from averager.replica.inner import WrappedOptimizers
from averager.replica.placement import Parameters
from averager_client._ranks.shards import is_sharded

_LIMIT = "With a process_group that works only for a float32 model under DDP, without offload."


def needs_stand_ins(values: Named, parameters: Parameters) -> bool:
    return any(
        is_sharded(p) or (p.dtype, p.device) != (values[n].dtype, values[n].device) for n, p in parameters.items()
    )


@contextmanager
def standing_in(wrapped: WrappedOptimizers, values: Named, parameters: Parameters) -> Iterator[Parameters]:
    """Inside, the optimizers' groups and states hold new parameters with these values, in place of the model's."""
    stand_ins = {name: torch.nn.Parameter(value) for name, value in values.items()}
    lists, states = _containers_of(wrapped)
    require_replaceable(wrapped, parameters)
    _replace(lists, states, parameters, stand_ins)
    try:
        yield stand_ins
    finally:
        _replace(lists, states, stand_ins, parameters)
    require_replaceable(wrapped, stand_ins)


def require_replaceable(wrapped: WrappedOptimizers, parameters: Parameters) -> None:
    """Raises if a step might reach these parameters by another way than through its groups and its state."""
    if wrapped.has_hooks:
        raise ConfigError(f"A step hook of {wrapped.name} may use the model's parameters. {_LIMIT}")
    ids, skipped = set(map(id, parameters.values())), {id(each) for kind in _containers_of(wrapped) for each in kind}
    for part in wrapped.states:
        if _refers_to(vars(part.optimizer), ids, skipped):
            name = type(part.optimizer).__name__
            raise ConfigError(f"{name} refers to its parameters outside param_groups and state. {_LIMIT}")


def _containers_of(wrapped: WrappedOptimizers) -> tuple[list[list[Any]], list[Any]]:
    optimizers = [part.optimizer for part in wrapped.states]
    return [group["params"] for each in optimizers for group in each.param_groups], [each.state for each in optimizers]


def _replace(lists: list[list[Any]], states: list[Any], old: Parameters, new: Parameters) -> None:
    """In place, since optimizers may share these. Some keep their state under a parameter's id."""
    by_id = {id(old[name]): new[name] for name in old}
    for members in lists:
        members[:] = [by_id.get(id(member), member) for member in members]
    for state in states:
        for key in list(state):
            if id(key) in by_id:
                state[by_id[id(key)]] = state.pop(key)
            elif type(key) is int and key in by_id:
                state[id(by_id[key])] = state.pop(key)


def _refers_to(tree: Any, ids: Container[int], skipped: Container[int]) -> bool:
    if id(tree) in skipped:
        return False
    if isinstance(tree, Mapping | list | tuple | set):
        branches = [*tree, *tree.values()] if isinstance(tree, Mapping) else tree
        return any(_refers_to(branch, ids, skipped) for branch in branches)
    return id(tree) in ids or (type(tree) is int and tree in ids)
