"""Frozen weights do not travel, so trainers compare sketches of them to notice different base models."""

import functools
import logging
from collections.abc import Callable, Container, Iterable, Sequence

import torch

from averager.replica.sketch import sketch
from averager.wire.step_metadata import distance
from averager_client._optim.state.parameters import Parameters

logger = logging.getLogger("averager")

ROUNDING_16_BIT = 2e-2  # bf16 is off by up to 0.4%, and a sketch only estimates


class FrozenWeights:
    def __init__(self, parameters: Parameters, read: Callable[[Parameters], Iterable[torch.Tensor]]) -> None:
        self._parameters, self._read = parameters, read
        self._has_warned = False

    @functools.cached_property
    def sketch(self) -> list[float]:
        return sketch(self._read(self._parameters))

    def compare(self, theirs: Sequence[float], shared: Container[str]) -> None:
        """If some have changed and are `shared`, the two sketches were taken at different steps, and tell nothing."""
        if not theirs or self._has_warned or any(name in shared for name in self._parameters):
            return
        if (gap := distance(theirs, self.sketch)) > ROUNDING_16_BIT:
            self._has_warned = True
            advice = "They never travel, so check that every trainer loads the same base model, or seeds it alike."
            logger.warning("This trainer's frozen weights differ from the run's by about %.0f%%. %s", 100 * gap, advice)
