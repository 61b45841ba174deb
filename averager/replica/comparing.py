"""Comparing many tensors with one wait for each device. A verdict stays on its device until all are read together."""

from collections.abc import Mapping

import torch

from averager.compression.compressors.base import Named
from averager.compression.devices import HOST, moved

Verdict = torch.Tensor | bool

_EXCERPT_VALUES = 2048
_ROUNDINGS = 4


def differs(tensor: torch.Tensor, other: torch.Tensor | None) -> Verdict:
    """NaN equals NaN."""
    if other is None or tensor.shape != other.shape:
        return True
    other = other.to(tensor.device)
    return ((tensor != other) & ~(tensor.isnan() & other.isnan())).any()


def excerpt(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced values, or all of a small tensor. The spacing is odd, so that they fall in different columns."""
    return tensor.reshape(-1)[:: tensor.numel() // _EXCERPT_VALUES | 1]


def has_moved(tensor: torch.Tensor, old_excerpt: torch.Tensor) -> Verdict:
    """By more than the rounding that a cast leaves, or merging an adapter into it and taking it out again."""
    new = excerpt(tensor)
    if new.shape != old_excerpt.shape or not (new.is_floating_point() and new.numel()):
        return differs(new, old_excerpt)
    old, rounding = old_excerpt.to(new), _ROUNDINGS * torch.finfo(new.dtype).eps
    return ((new - old).abs() > rounding * old.nan_to_num(0.0, 0.0, 0.0).abs().max()).any()


def names_where(verdicts: Mapping[str, Verdict]) -> list[str]:
    read = on_host({name: verdict for name, verdict in verdicts.items() if isinstance(verdict, torch.Tensor)})
    return [name for name, verdict in verdicts.items() if read.get(name, verdict)]


def on_host(scalars: Named) -> dict[str, int]:
    """Of integers or booleans."""
    return {name: int(scalar) for name, scalar in moved(scalars, dict.fromkeys(scalars, HOST)).items()}
