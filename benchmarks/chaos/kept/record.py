"""What happened in a storm, and the guarantees that a kept run must have held to."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.chaos.kept.recipe import true_digests
from benchmarks.chaos.kept.trainer import Sighting


@dataclass(frozen=True)
class Fault:
    kind: str
    struck_at: float
    healed_at: float
    recovered_at: float  # All trainers have stepped again, and all keepers have saved that. Infinite if they never do.
    saved_step: int | None  # If every trainer was dead: the furthest that a keeper had on its disk.


@dataclass(frozen=True)
class Record:
    seconds: float
    faults: list[Fault]
    sightings: list[Sighting]  # in order of time
    crashes: list[str]  # Logs that hold a traceback.

    @property
    def blackouts(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.saved_step is not None]

    @functools.cached_property
    def violations(self) -> list[str]:
        stalls = [f"the run did not recover from: {f.kind}" for f in self.faults if f.recovered_at == float("inf")]
        states = self._unequal_states() if self.sightings[0].history else self._wrong_states()
        return [*self._wrong_restarts(), *self._steps_back(), *stalls, *states]

    def last_step_before(self, moment: float) -> int:
        return max((seen.step for seen in self.sightings if seen.at < moment), default=0)

    def first_step_after(self, moment: float) -> int | None:
        return min((seen.step for seen in self.sightings if seen.at > moment), default=None)

    def _wrong_states(self) -> Iterator[str]:
        truth = list(true_digests(max(seen.step for seen in self.sightings)))
        for seen in self.sightings:
            if seen.digest != truth[seen.step]:
                yield f"{seen.name}, with seed {seen.seed}, held another state at step {seen.step} than the true one"

    def _unequal_states(self) -> Iterator[str]:
        """Every batch is one sample, and comes after a sighting."""
        digests: dict[str, str] = {}
        for batches, seen in enumerate(self.sightings):
            if digests.setdefault(seen.history, seen.digest) != seen.digest:
                yield f"{seen.name}, with seed {seen.seed}, held other weights at step {seen.step} than another"
            if seen.samples > batches:
                yield f"step {seen.step} has counted {seen.samples} batches, where {batches} had been computed"

    def _wrong_restarts(self) -> Iterator[str]:
        for fault in self.blackouts:
            last, first = self.last_step_before(fault.healed_at), self.first_step_after(fault.healed_at)
            # The trainers may have died between a step's commit and writing it down.
            if first is not None and not fault.saved_step <= first <= last + 1:
                yield f"a run that was at step {last}, and saved at step {fault.saved_step}, went on from step {first}"

    def _steps_back(self) -> Iterator[str]:
        for before, after in itertools.pairwise(sorted(self.sightings)):
            if (before.name, before.seed) == (after.name, after.seed) and after.step < before.step:
                yield f"{after.name} went back from step {before.step} to step {after.step}"
