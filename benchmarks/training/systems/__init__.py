"""The systems under test. Each joins the other trainers, and returns a function that trains on one batch."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.training.fleet import Seat
from benchmarks.training.recipe import Recipe

Train = Callable[[torch.Tensor], bool]  # true if the model now holds weights that are worth scoring


@dataclass(frozen=True)
class System:
    """A function in one of this package's modules, by name, so that a trainer imports only what it runs."""

    module: str
    function: str

    @property
    def is_ours(self) -> bool:
        return self.module == "averager"

    def connect(self, seat: Seat, recipe: Recipe) -> Train:
        train: Train = getattr(importlib.import_module(f"{__name__}.{self.module}"), self.function)(seat, recipe)
        return train


SYSTEMS = {
    "fp16": System("averager", "fp16"),
    "int8": System("averager", "int8"),
    "powersgd": System("averager", "powersgd"),
    "diloco": System("averager", "diloco"),
    "ddp-fp16": System("ddp", "fp16"),
    "ddp-powersgd": System("ddp", "powersgd"),
    "hivemind-fp16": System("hivemind", "fp16"),
    "hivemind-powersgd": System("hivemind", "powersgd"),
    "hivemind-local": System("hivemind", "local"),
    "alone": System("alone", "alone"),
}
