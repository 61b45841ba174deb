"""Tensors that say where they came from, so that a mean can be checked with no other knowledge.

Each trainer writes a stamp into its own slot of one small tensor, and fills the others with a pattern times a level
that follows from the stamp. A mean thus shows which call of which trainer is in it, and what the rest must be.
"""

import functools
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import torch

NAMES = ("ada", "bob", "cy", "dan", "eve", "flo", "gus", "hal")
LIVES = 100_000  # A stamp's numbers have to survive a float32 mean.

Tensors = dict[str, torch.Tensor]

_TOLERANCE = 1e-3  # Of the largest value. The wrong call of the lightest trainer shows as 3e-3 or more.
_MATRIX_SIDE = 128


class Stamp(NamedTuple):
    name: str
    life: int  # Tells a restarted trainer from its former self.
    call: int

    @property
    def level(self) -> float:
        return 1 + (self.life + self.call) % 8


def weight_of(name: str) -> int:
    return NAMES.index(name) + 1


def contribution(stamp: Stamp, values: int, *, with_matrix: bool) -> Tensors:
    stamps = torch.zeros(len(NAMES), 2)
    stamps[NAMES.index(stamp.name)] = torch.tensor([stamp.life, stamp.call])
    tensors = {"stamps": stamps.flatten(), "vector": stamp.level * _pattern((values,))}
    if with_matrix:
        tensors["matrix"] = stamp.level * _pattern((_MATRIX_SIDE, _MATRIX_SIDE))
    return tensors


def stamps_in(mean: Tensors, total_weight: float) -> list[Stamp]:
    slots = zip(NAMES, mean["stamps"].view(-1, 2).nan_to_num().tolist(), strict=True)
    return [
        Stamp(name, *(round(n * total_weight / weight_of(name)) for n in slot)) for name, slot in slots if any(slot)
    ]


def flaw_in(mean: Tensors, stamps: list[Stamp], named: Iterable[str]) -> str:
    """What keeps this from being the mean of exactly the named trainers, if anything does."""
    found = sorted(stamp.name for stamp in stamps)
    if found != sorted(name.partition("-")[0] for name in named):  # A clash of names adds a suffix.
        return f"the mean holds {found}, but names {sorted(named)}"
    level = sum(weight_of(stamp.name) * stamp.level for stamp in stamps) / sum(map(weight_of, found))
    for name in mean.keys() - {"stamps"}:
        error = (mean[name] - level * _pattern(mean[name].shape)).abs().max().item() / level
        if not error <= _TOLERANCE:
            return f"the mean's {name} is off by {error:.2g}"
    return ""


def digest(tensors: Tensors) -> str:
    total = hashlib.sha256()
    for tensor in tensors.values():
        total.update(tensor.numpy())
    return total.hexdigest()[:16]


@functools.cache
def _pattern(shape: tuple[int, ...]) -> torch.Tensor:
    """A matrix has rank 1, so PowerSGD owes the exact mean too."""
    sides = [torch.arange(side, dtype=torch.float32).cos() for side in shape]
    return functools.reduce(torch.outer, sides)
