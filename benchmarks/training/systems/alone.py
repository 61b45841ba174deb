"""The control: four trainers that never talk. It shows how much of a system's progress is owed to averaging."""

import torch

from benchmarks.training.fleet import Seat
from benchmarks.training.recipe import Recipe
from benchmarks.training.systems import Train


def alone(seat: Seat, recipe: Recipe) -> Train:
    def train(batch: torch.Tensor) -> bool:
        recipe.backward(batch)
        recipe.update()
        return True

    return train
