"""A few numbers that show how far apart two trainers' weights are, without sending the weights."""

import functools
import math
from collections.abc import Iterable

import numpy as np
import torch

_PROJECTIONS = 4
_ROW = 1021  # a prime, so that no layer's rows line up with it
_ROWS_AT_ONCE = 1024


def sketch(tensors: Iterable[torch.Tensor]) -> list[float]:
    """The norm of all the values, and then their projections on a few fixed patterns of signs.

    All are NaN if a tensor is on the meta device. The distance to such a sketch is NaN too, and exceeds no limit.
    """
    totals: dict[torch.device, torch.Tensor] = {}
    for index, tensor in enumerate(tensors):
        if tensor.is_meta:
            return [math.nan] * (1 + _PROJECTIONS)
        flat = (tensor.dequantize() if tensor.is_quantized else tensor).detach().reshape(-1)
        for part, values in enumerate(torch.split(flat, _ROW * _ROWS_AT_ONCE)):
            own = _sketch_part(values.float(), shift=(7 * index + 131 * part) % _ROWS_AT_ONCE)
            totals[own.device] = totals.get(own.device, 0) + own
    nothing = torch.zeros(1 + _PROJECTIONS, dtype=torch.float32, device="cpu")
    squares, *projections = sum((total.cpu() for total in totals.values()), nothing).tolist()
    return [math.sqrt(squares), *projections]


def _sketch_part(values: torch.Tensor, shift: int) -> torch.Tensor:
    across, down = _signs(values.device)
    if len(values) % _ROW:
        values = torch.nn.functional.pad(values, (0, -len(values) % _ROW))
    rows = values.view(-1, _ROW)
    # Not `rows @ across.T`: TF32 and autocast would round it far more than the drift that it must show.
    sums = torch.stack([(rows * signs).sum(dim=1) for signs in across], dim=1)
    projections = (sums * down[shift : shift + len(rows)]).sum(dim=0)
    return torch.cat([torch.linalg.vector_norm(rows, dim=1).square().sum()[None], projections])


@functools.cache
def _signs(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream fixed
    shapes = (_PROJECTIONS, _ROW), (2 * _ROWS_AT_ONCE, _PROJECTIONS)
    across, down = (torch.tensor(random.choice([-1, 1], shape), dtype=torch.float32, device=device) for shape in shapes)
    return across, down
