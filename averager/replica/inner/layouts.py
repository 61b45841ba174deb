"""A snapshot holds tensors in row-major order. Some state, such as eigenvectors, is kept in another, and a product
with it then rounds differently. So the order is saved too."""

from collections.abc import Mapping
from typing import Any

import torch

from averager.replica.trees import tensors_in


def layouts_of(entry: Any, parameter: torch.Tensor) -> dict[int, list[int]]:
    """By a tensor's place in a parameter's state, its dimensions from the outermost. Usual layouts are left out."""
    return {
        place: sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        for place, tensor in enumerate(tensors_in(entry))
        if not tensor.is_contiguous() and (tensor.shape, tensor.stride()) != (parameter.shape, parameter.stride())
    }


def check_layouts(layouts: Mapping[int, list[int]]) -> None:
    if any(sorted(order) != list(range(len(order))) for order in layouts.values()):
        raise ValueError("a tensor's layout is not an order of its dimensions")


def lay_out(entry: Any, layouts: Mapping[int, tuple[int, ...] | list[int]]) -> None:
    for place, tensor in enumerate(tensors_in(entry)):
        if len(order := layouts.get(place, ())) == tensor.dim() > 0:
            tensor.data = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(
                tensor
            )
