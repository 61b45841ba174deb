"""The caller's tensors and arrays: checked, named, and seen as torch tensors."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from averager.compression.chunks import LARGEST_VALUE
from averager.errors import NonFiniteError, TensorError
from averager.wire import pb

Array = torch.Tensor | npt.NDArray[np.floating[Any]]
Tensors = Iterable[Array] | Mapping[str, Array]

SOURCE_DTYPES = {
    torch.float64: pb.DTYPE_FLOAT64,
    torch.float32: pb.DTYPE_FLOAT32,
    torch.float16: pb.DTYPE_FLOAT16,
    torch.bfloat16: pb.DTYPE_BFLOAT16,
}


class Inputs:
    """`tensors` shares memory with the caller's, except for the odd ones that `write_back` copies home."""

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
        if not value.is_floating_point():
            raise _not_floating(name, value.dtype)
        if value.layout != torch.strided or value.is_meta or value.is_nested:
            raise TensorError(f"Tensor {name!r} is sparse, nested or on the meta device. Give a dense one.")
        tensor = value.detach()
        if not tensor.is_contiguous() and any(
            n > 1 and not s for n, s in zip(tensor.shape, tensor.stride(), strict=True)
        ):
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


def require_finite(tensors: Mapping[str, torch.Tensor], what: str = "Tensor") -> None:
    """Waits for each device once, whatever the number of tensors."""
    names: dict[tuple[torch.device, torch.dtype], list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.numel():
            names.setdefault((tensor.device, tensor.dtype), []).append(name)
    for (_, dtype), group in names.items():
        # A sum of squares is the quickest pass there is, and only one that overflows needs a closer look.
        norms = (
            torch.stack(torch._foreach_norm([tensors[name] for name in group])).tolist()
            if dtype == torch.float32
            else None
        )
        suspects = (
            group if norms is None else [name for name, norm in zip(group, norms, strict=True) if not norm < math.inf]
        )
        _require_in_range({name: tensors[name] for name in suspects}, what)


def _require_in_range(tensors: Mapping[str, torch.Tensor], what: str) -> None:
    extremes = (
        torch.stack([extreme for t in tensors.values() for extreme in torch.aminmax(t)]).tolist() if tensors else []
    )
    for index, extreme in enumerate(extremes):
        if not abs(extreme) <= LARGEST_VALUE:
            raise NonFiniteError(
                f"{what} {list(tensors)[index // 2]!r} holds {extreme}, and values must be finite in float32. "
                "Nothing was sent, and the others go on without this contribution."
            )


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
