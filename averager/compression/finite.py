"""Norms, and the check that keeps NaN and infinities out of a round."""

import math
from collections.abc import Mapping

import torch

from averager.compression.codecs.base import LARGEST_VALUE
from averager.compression.devices import end_to_end
from averager.errors import NonFiniteError


def norm_of(values: torch.Tensor) -> float:
    """Of float32 values, whose squares may well be beyond float32 at either end."""
    norm = float(torch.linalg.vector_norm(values))
    return norm if fits_float32(norm) else float(torch.linalg.vector_norm(values.cpu().double()))


def fits_float32(norm: float) -> bool:
    """Whether a norm that was summed in float32 can be trusted."""
    return 1e-12 < norm < 1e18


def require_finite(tensors: Mapping[str, torch.Tensor], what: str = "Tensor") -> None:
    """Waits once for each device and dtype, whatever the number of tensors."""
    groups: dict[tuple[torch.device, torch.dtype], list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append(name)
    for (_, dtype), names in groups.items():
        if dtype == torch.float32:  # a norm is the quickest pass, and only one that overflows needs a closer look
            norms = torch.stack(torch._foreach_norm([tensors[name] for name in names])).tolist()
            names = [name for name, norm in zip(names, norms, strict=True) if not norm < math.inf]
        extremes = [extreme for name in names for extreme in torch.aminmax(tensors[name])]
        for index, extreme in enumerate(end_to_end(extremes).tolist() if extremes else ()):
            if not abs(extreme) <= LARGEST_VALUE:
                raise NonFiniteError(
                    f"{what} {names[index // 2]!r} holds {extreme}, and values must be finite in float32. "
                    "Nothing was sent, and the others go on without this contribution."
                )
