"""The caller's tensors and arrays: checked, named, and seen as torch tensors."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from averager.errors import TensorError
from averager.wire import pb
from averager_client._ranks.shards import is_sharded

Array = torch.Tensor | npt.NDArray[np.floating[Any]]
Tensors = Iterable[Array] | Mapping[str, Array]

SOURCE_DTYPES = {
    torch.float64: pb.DTYPE_FLOAT64,
    torch.float32: pb.DTYPE_FLOAT32,
    torch.float16: pb.DTYPE_FLOAT16,
    torch.bfloat16: pb.DTYPE_BFLOAT16,
}


class Inputs:
    """`tensors` shares memory with the caller's, except where it holds a copy, which `write_back` copies back."""

    def __init__(self, given: Tensors) -> None:
        self._copies: list[Callable[[], object]] = []
        self.tensors = {name: self._as_tensor(name, value) for name, value in _named(given)}
        if not self.tensors:
            raise TensorError("There are no tensors to average.")

    def write_back(self) -> None:
        for copy in self._copies:
            copy()

    def _as_tensor(self, name: str, value: object) -> torch.Tensor:
        if isinstance(value, np.ndarray):
            return self._from_numpy(name, value)
        if not isinstance(value, torch.Tensor):
            advice = " A parameter that took no part has no gradient: give zeros." if value is None else ""
            raise TensorError(
                f"Tensor {name!r} must be a torch tensor or NumPy array, found {type(value).__name__}.{advice}"
            )
        if is_sharded(value):
            raise TensorError(f"Tensor {name!r} is sharded. Give its full_tensor(), or use SwarmOptimizer or DiLoCo.")
        if not value.is_floating_point():
            raise _not_floating(name, value.dtype)
        if value.layout != torch.strided or value.is_meta or value.is_nested:
            raise TensorError(f"Tensor {name!r} is sparse, nested or on the meta device. Give a dense one.")
        tensor = value.detach()
        dimensions = () if tensor.is_contiguous() else zip(tensor.shape, tensor.stride(), strict=True)
        if any(size > 1 and not stride for size, stride in dimensions):
            raise _not_writable(name)
        if tensor.dtype in SOURCE_DTYPES:
            return tensor
        working = tensor.to(torch.float32)  # torch has next to no arithmetic for 8-bit floats
        self._copies.append(functools.partial(tensor.copy_, working))
        return working

    def _from_numpy(self, name: str, array: npt.NDArray[Any]) -> torch.Tensor:
        if array.dtype.kind != "f":
            raise _not_floating(name, array.dtype)
        if not array.flags.writeable:
            raise _not_writable(name)
        try:
            return self._as_tensor(name, torch.from_numpy(array))
        except (TypeError, ValueError):  # negative strides, another byte order, or long double
            with np.errstate(over="ignore"):
                working = np.array(array, dtype=f"f{min(array.dtype.itemsize, 8)}", order="C")
            self._copies.append(functools.partial(np.copyto, array, working))
            return torch.from_numpy(working)


def _named(given: Tensors) -> list[tuple[str, object]]:
    if isinstance(given, Mapping):
        if odd := [name for name in given if not isinstance(name, str)]:
            raise TensorError(f"Tensors' names must be strings, found {odd[0]!r}.")
        return [(name, given[name]) for name in sorted(given)]  # trainers may have built theirs in any order
    if isinstance(given, torch.Tensor | np.ndarray):
        return [("0", given)]
    if not isinstance(given, Iterable):
        raise TensorError(f"Expected a sequence or a mapping of tensors, found {type(given).__name__}.")
    return [(str(index), value) for index, value in enumerate(given)]


def _not_floating(name: str, dtype: object) -> TensorError:
    return TensorError(
        f"Tensor {name!r} has dtype {dtype}, and only real floating-point tensors can be averaged. "
        "Leave it out, or convert it."
    )


def _not_writable(name: str) -> TensorError:
    return TensorError(f"Tensor {name!r} is read-only or expanded, so the mean cannot be written to it. Give a copy.")
