"""Matrix products as other hardware rounds them. Each mode holds for the thread that enters it."""

import torch
from torch.overrides import TorchFunctionMode

_PRODUCTS = {"addbmm", "addmm", "addmv", "baddbmm", "bmm", "einsum", "linear", "matmul", "mm", "mv", "tensordot"}


class Tf32(TorchFunctionMode):
    """Keeps 10 bits of the mantissa of each float32 factor."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (name := function.__name__.strip("_")) in _PRODUCTS:
            summands = int("add" in name)
            args = *args[:summands], *map(_as_tf32, args[summands:])
        return function(*args, **kwargs or {})


class SplitSums(TorchFunctionMode):
    """Sums each half of a bf16 product by itself, as a kernel may that shares the work between cores."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__.strip("_") != "matmul" or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        left, right = args
        return left[:, ::2] @ right[::2] + left[:, 1::2] @ right[1::2]


def _as_tf32(factor):
    if not isinstance(factor, torch.Tensor) or factor.dtype != torch.float32:
        return factor
    rounded = (factor.detach().view(torch.int32) + 2**12).bitwise_and(-(2**13)).view(torch.float32)
    return factor + (rounded - factor.detach())  # gradients pass through
