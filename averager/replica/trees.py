"""Looking through nested dictionaries, lists and tuples."""

import functools
import logging
import random
from collections.abc import Iterator
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

_CODE = type, FunctionType, MethodType, ModuleType, functools.partial, Enum, logging.Logger
_NOT_HELPERS = *_CODE, random.Random, torch.Tensor, torch.nn.Module, torch.optim.Optimizer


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
    """Those that may hold state in attributes, other than models and optimizers."""
    return [leaf for leaf in leaves(tree) if hasattr(leaf, "__dict__") and not isinstance(leaf, _NOT_HELPERS)]


def opaque_in(tree: Any) -> list[Any]:
    """Values that are not plain and have no attributes to look into, such as an iterator or an object with slots."""
    settings = int, float, str, type(None), torch.device, torch.dtype
    others = [leaf for leaf in leaves(tree) if not isinstance(leaf, settings)]
    return [leaf for leaf in others if not (hasattr(leaf, "__dict__") or callable(leaf))]
