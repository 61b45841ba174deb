"""Lazy parameters take their shapes from a checkpoint or a snapshot, if that comes before a forward pass."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch.nn import UninitializedParameter

from averager.compression.compressors.base import Shape
from averager.wire.manifests import require_same_model
from averager_client._optim.state.parameters import Parameters


def lazy_among(parameters: Parameters) -> dict[str, UninitializedParameter]:
    return {name: parameter for name, parameter in parameters.items() if isinstance(parameter, UninitializedParameter)}


def require_fit(parameters: Parameters, saved: Mapping[str, Shape]) -> None:
    lazy = lazy_among(parameters)
    require_same_model(saved, {n: saved.get(n, ()) if n in lazy else tuple(p.shape) for n, p in parameters.items()})


@contextmanager
def shaped_like(parameters: Parameters, saved: Mapping[str, Shape]) -> Iterator[None]:
    """The block must give them values. If it raises, they are lazy again."""
    require_fit(parameters, saved)
    with ExitStack() as undo:
        for name, parameter in lazy_among(parameters).items():
            parameter.materialize(saved[name])
            undo.callback(_make_lazy, parameter)
        yield
        undo.pop_all()


def _make_lazy(parameter: torch.Tensor) -> None:
    parameter.data = parameter.new_empty(0)
    parameter.__class__ = UninitializedParameter
