"""Where a replica's live buffers are, and of which kind each is.

- Floating-point vectors and scalars are *statistics*.
- Single integers are *counters*.
- The rest are *tables*, and so is every *frozen* tensor: one that each trainer loads for itself.
"""

import abc
import zlib

import torch

from averager.compression.compressors.base import Named


class Slots(abc.ABC):
    frozen: frozenset[str] = frozenset()

    @abc.abstractmethod
    def read(self) -> dict[str, torch.Tensor]:
        """Those that hold values, sorted by name."""

    @abc.abstractmethod
    def names(self) -> set[str]:
        """Also of those that hold none yet."""

    @abc.abstractmethod
    def reshape(self, like: Named) -> None:
        """Gives each its shape, and zeros. Unknown names are ignored."""

    def is_statistic(self, name: str, buffer: torch.Tensor) -> bool:
        return buffer.is_floating_point() and buffer.dim() <= 1 and name not in self.frozen

    def is_counter(self, name: str, buffer: torch.Tensor) -> bool:
        is_integer = not (buffer.is_floating_point() or buffer.is_complex())
        return is_integer and buffer.numel() == 1 and name not in self.frozen

    def is_table(self, name: str, buffer: torch.Tensor) -> bool:
        return not (self.is_statistic(name, buffer) or self.is_counter(name, buffer))


def short_id(name: str) -> int:
    """What stands for a table's name in a step."""
    return zlib.crc32(name.encode(errors="backslashreplace"))


def fit(one: torch.Tensor, other: torch.Tensor) -> bool:
    """A buffer with at most one value may be a placeholder, which its module sizes once it has seen an input."""
    return one.shape == other.shape or min(one.numel(), other.numel()) <= 1
