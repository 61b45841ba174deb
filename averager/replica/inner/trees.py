"""Looking through nested dictionaries, lists and tuples."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

import torch


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def optimizers_in(tree: Any) -> list[torch.optim.Optimizer]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.optim.Optimizer)]


def objects_in(tree: Any) -> list[Any]:
    """Those that may hold state which is not plain. Functions and enums hold none."""
    others = torch.Tensor, torch.optim.Optimizer, Enum
    return [
        leaf for leaf in leaves(tree) if hasattr(leaf, "__dict__") and not (callable(leaf) or isinstance(leaf, others))
    ]
