"""Finding which of many tensors have changed, with one wait for each device."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from averager.compression.compressors.base import Named

Verdict = torch.Tensor | bool  # a tensor stays on its device until all are read together

_EXCERPT_VALUES = 2048
_ROUNDINGS = 2


def differs(tensor: torch.Tensor, other: torch.Tensor | None) -> Verdict:
    """NaN equals NaN."""
    if other is None or tensor.shape != other.shape:
        return True
    other = other.to(tensor.device)
    if tensor.is_cpu and tensor.equal(other):  # several times faster, and there is no device to wait for
        return False
    return ((tensor != other) & ~(tensor.isnan() & other.isnan())).any()


def names_where(verdicts: Mapping[str, Verdict]) -> list[str]:
    read = on_host({name: verdict for name, verdict in verdicts.items() if isinstance(verdict, torch.Tensor)})
    return [name for name, verdict in verdicts.items() if read.get(name, verdict)]


def on_host(scalars: Named) -> dict[str, Any]:
    by_device: dict[torch.device, list[str]] = {}
    for name, scalar in scalars.items():
        by_device.setdefault(scalar.device, []).append(name)
    values: dict[str, Any] = {}
    for names in by_device.values():
        values.update(zip(names, torch.stack([scalars[name] for name in names]).tolist(), strict=True))
    return {name: values[name] for name in scalars}


def excerpt(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced values, or all of a small tensor, in float32. It may be a view."""
    spacing = tensor.numel() // _EXCERPT_VALUES | 1  # odd, so that they fall in different columns
    if tensor.is_contiguous():
        return tensor.view(-1)[::spacing].float()
    return tensor.take(torch.arange(0, tensor.numel(), spacing, device=tensor.device)).float()


def moved_from(excerpts: Named, tensors: Named, *, beyond_rounding: bool) -> list[str]:
    """Rounding is what a cast leaves, or merging an adapter into a tensor and taking it out again."""
    new = {name: excerpt(tensors[name]) for name in excerpts if name in tensors and tensors[name].numel()}
    resized = [name for name, values in new.items() if values.shape != excerpts[name].shape]
    if not (names := sorted(new.keys() - resized)):
        return resized
    old = [excerpts[name].to(new[name].device) for name in names]
    gaps, sizes = (
        on_host(dict(zip(names, torch._foreach_norm(values, math.inf), strict=True)))
        for values in (torch._foreach_sub([new[name] for name in names], old), old)
    )
    roundings = _ROUNDINGS if beyond_rounding else 0
    return resized + [name for name in names if gaps[name] > roundings * _epsilon(tensors[name]) * sizes[name]]


def _epsilon(tensor: torch.Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
