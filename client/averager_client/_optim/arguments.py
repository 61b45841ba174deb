"""Checks of what a script passes to the two optimizers."""

import numbers
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from averager.config.values import parse_count
from averager.errors import ConfigError
from averager.replica.inner import WrappedOptimizers

Optimizers = Optimizer | Sequence[Optimizer]
Schedulers = LRScheduler | Sequence[LRScheduler] | None
Folder = str | os.PathLike[str] | None

LARGEST_BATCH = 2**40


def require_instance(value: object, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise ConfigError(f"{name} must be an instance of {kind.__name__}, found {type(value).__name__}.")


def wrap(inner: Optimizers, scheduler: Schedulers) -> WrappedOptimizers:
    optimizers = inner if isinstance(inner, Sequence) else [inner]
    schedulers = scheduler if isinstance(scheduler, Sequence) else [scheduler]
    for optimizer in optimizers:
        require_instance(optimizer, Optimizer, "inner")
    return WrappedOptimizers(optimizers, [scheduler for scheduler in schedulers if scheduler is not None])


def parse_target(value: object) -> int:
    """0 stands for none."""
    return 0 if value is None else parse_count(value, "target_batch_size", LARGEST_BATCH)


def parse_samples(value: object) -> int:
    """A count of tokens is often the sum of a mask, which is a tensor, and of floats if the mask is."""
    count: Any = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    is_number = isinstance(count, numbers.Real) and not isinstance(count, bool)
    if not is_number or not 0 <= count <= LARGEST_BATCH or count % 1:
        raise ConfigError(f"batch_size must be a whole number from 0 to {LARGEST_BATCH}, found {value!r}.")
    return int(count)
