"""Frozen weights do not travel, so trainers compare sketches of them to notice different base models."""

import functools
import logging
from collections.abc import Container, Sequence

from averager.replica.sketch import sketch
from averager.wire.step_metadata import distance
from averager_client._optim.state.parameters import Parameters
from averager_client._ranks.shards import is_sharded, local_part

logger = logging.getLogger("averager")

ROUNDING_16_BIT = 2e-2  # bf16 is off by up to 0.4%, and a sketch only estimates


class FrozenWeights:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._has_warned = False

    @functools.cached_property
    def sketch(self) -> list[float]:
        return sketch(local_part(p).to("meta") if is_sharded(p) else p for p in self._parameters.values())

    def compare(self, theirs: Sequence[float], shared: Container[str]) -> None:
        """If some have changed and are `shared`, the two sketches were taken at different steps, and tell nothing."""
        if not theirs or self._has_warned or any(name in shared for name in self._parameters):
            return
        if (gap := distance(theirs, self.sketch)) > ROUNDING_16_BIT:
            self._has_warned = True
            advice = "They never travel, so check that every trainer loads the same base model, or seeds it alike."
            logger.warning("This trainer's frozen weights differ from the run's by about %.0f%%. %s", 100 * gap, advice)
