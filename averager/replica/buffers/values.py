"""A buffer's values as the finite float32 numbers that a round carries, and back.

`old` is the buffer as of the last step, which every replica has alike, or None if it had no such shape then.
"""

import torch

# This stands for infinity, and for masks of `finfo.min`. Any weighted share of it is above the threshold.
_INFINITY, _INFINITY_THRESHOLD = 2.0**120, 2.0**80


def to_wire(buffer: torch.Tensor, old: torch.Tensor | None) -> torch.Tensor:
    if not buffer.is_floating_point():  # integers travel as their change, since float32 would round a large count
        return (buffer.long() - _integers(old)).float()
    if old is not None:  # a batch that a `GradScaler` skipped may have poisoned some values
        buffer = buffer.where(buffer.isfinite(), old)
    return buffer.float().clamp(-_INFINITY, _INFINITY).nan_to_num(0.0)


def from_wire(mean: torch.Tensor, old: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    if not dtype.is_floating_point:
        return (mean.round().long() + _integers(old)).to(dtype)
    is_huge = mean.abs() > _INFINITY_THRESHOLD
    if old is None:
        return torch.where(is_huge, mean * torch.inf, mean).to(dtype)
    return torch.where(is_huge & (old.float().abs() >= _INFINITY), old, mean).to(dtype)


def carried_over(before: torch.Tensor, now: torch.Tensor, agreed: torch.Tensor) -> torch.Tensor:
    """The agreed values, with the change from `before` to `now` on top. A variance does not turn negative by that."""
    if not before.shape == now.shape == agreed.shape:
        return now if now.numel() > agreed.numel() else agreed
    if not now.is_floating_point():
        return torch.where(now == before, agreed, now)
    moved = agreed + (now - before)
    is_sound = moved.isfinite() & ((moved >= 0) | (agreed < 0) | (now < 0))
    return torch.where((now == before) | ~now.isfinite(), agreed, torch.where(is_sound, moved, now))


def _integers(old: torch.Tensor | None) -> torch.Tensor | int:
    return 0 if old is None else old.long()
