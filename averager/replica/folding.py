"""Applying a journal's steps to a snapshot, without the model's code. Nothing that was received is ever executed.

A snapshot's *recipe* says what else that takes: PowerSGD's rank, which buffers are frozen parameters, and how to build
the inner optimizers if they are torch's own.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from averager.compression.compressors.base import Means, Named, Payload
from averager.compression.setting import Compression
from averager.replica.buffers import Buffers
from averager.replica.buffers.slots import Slots
from averager.replica.fragments import fragment_at
from averager.replica.histories import ancestry_of, extended, history_as_tree, history_from_tree
from averager.replica.inner import InnerOptimizer, WrappedOptimizers
from averager.replica.local_state import iterates_in
from averager.replica.parts import parts_of
from averager.replica.readings import Readings
from averager.replica.replica import Tree
from averager.replica.sketch import sketch
from averager.replica.steps import CommittedStep
from averager.replica.updates import clipping_factor, norm_for_clipping, scale, take_outer_step
from averager.replica.weights import Weights
from averager.wire.history import history_after
from averager.wire.step_metadata import DRIFT, LARGEST_DRIFT, distance
from averager.wire.vector import padded

_OPTIMIZERS = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD SparseAdam"
_CLASSES = {name: getattr(torch.optim, name) for name in _OPTIMIZERS.split() if hasattr(torch.optim, name)}


def is_foldable(snapshot: Mapping[str, Any]) -> bool:
    return "recipe" in snapshot and (bool(snapshot["outer"]) or _has_known_optimizers(snapshot))


class Folding:
    """It works in the snapshot's own tensors."""

    def __init__(self, snapshot: Tree) -> None:
        self.history = history_from_tree(snapshot["history"])
        self.has_drifted = bool(snapshot.get("drifted"))
        self._snapshot, self._weights, recipe = snapshot, snapshot["weights"], snapshot["recipe"]
        self._ancestry, self._readings, self._rank = ancestry_of(snapshot), Readings.of(snapshot), recipe["rank"]
        self._buffers = Buffers(_StoredSlots(snapshot["buffers"], recipe["frozen"]))
        self._buffers.restore(snapshot["buffers"], snapshot["learned"])
        self._inner = None if snapshot["outer"] else _build_optimizers(snapshot)
        self._iterates = iterates_in(snapshot) if snapshot["outer"] else []
        self._scratch = torch.empty(0, dtype=torch.float32)
        self._largest_gap = LARGEST_DRIFT if self._inner and self._inner.wrapped.multiplies_matrices else DRIFT

    @torch.no_grad()
    def apply(self, step: CommittedStep) -> None:
        metadata, carried = step.metadata, fragment_at(self.history.step, self._weights, step.plan.step.fragments)
        places = {name: weight.to("meta") for name, weight in carried.items()}
        mean = Payload(places, self._buffers.room_for_means(step.plan.step.tables))
        compression = Compression(step.plan.result_dtype, self._rank)
        compressor, tile = compression.compressor(mean), compression.format.tile
        unused = mean.names_in(step.plan.step.unused)
        step.require_lengths(compressor.lengths())
        if metadata.sketch and math.isfinite(metadata.sketch[0]):
            self.has_drifted |= not distance(metadata.sketch, sketch(self._weights.values())) <= self._largest_gap
        bounds = list(itertools.accumulate((padded(place.numel(), tile) for place in places.values()), initial=0))
        spans = dict(zip(places, itertools.pairwise(bounds), strict=True))
        factors: Means = list(map(list, step.means)) if compressor.phases > 1 else []  # small, and in each part
        compressor.expand(factors or [step.last_chunks_in(bounds[-1], math.inf)], mean)
        self._buffers.apply(mean.exact, unused, metadata.counters)
        used = sorted((name for name in places if name not in unused), key=compressor.kinds)  # factored ones together
        exact = {name: tensor.to("meta") for name, tensor in mean.exact.items()}

        def expand_in_parts() -> Iterator[Named]:
            for names in parts_of({name: places[name] for name in used}):
                part = self._room_for({name: places[name] for name in names})
                means = factors or [step.last_chunks_in(spans[names[0]][0], spans[names[-1]][1])]
                compressor.expand(means, Payload({**places, **part}, exact))
                yield part

        self._update(metadata.settings, expand_in_parts, step.lr_scale)
        self.history = history_after(step.plan, self.history)
        self._ancestry, self._readings = extended(self._ancestry, self.history), self._readings.after(step.plan.step)

    def snapshot(self) -> Tree:
        snapshot: Tree = self._snapshot | {"history": history_as_tree(self.history), "ancestry": self._ancestry}
        snapshot |= {"buffers": self._buffers.as_of_last_step, "learned": sorted(self._buffers.baseline.learned)}
        snapshot |= {"drifted": self.has_drifted, **self._readings.as_tree()}
        for iterate, weight in self._iterates:
            iterate.copy_(weight)
        if self._inner:
            before = self._snapshot["inner"]
            earlier = before.get("earlier") or {key: before[key] for key in ("scheduler", "scheduled")}
            # The hyper-parameters are those that the last step used, so a scheduler still has that step to take.
            schedule = {"scheduled": self.history.step - 1, "earlier": earlier}
            snapshot["inner"] = self._inner.snapshot(copy=False) | schedule
        return snapshot

    def _room_for(self, places: Named) -> Named:
        """Always in the same memory. New tensors for each part would cost page faults, and fragment the heap."""
        lengths = [padded(place.numel()) for place in places.values()]
        rooms = zip(places.items(), torch.split(self._scratch.resize_(sum(lengths)), lengths), strict=True)
        return {name: room[: place.numel()].view(place.shape) for (name, place), room in rooms}

    def _update(self, settings: Tree, parts: Callable[[], Iterator[Named]], lr_scale: float) -> None:
        if self._inner is None:
            for part in parts():
                take_outer_step(self._weights, self._snapshot["outer"], settings, part, lr_scale)
            return
        self._inner.wrapped.set_hyperparameters(settings["groups"])
        factor = None
        if (max_norm := settings["max_grad_norm"]) is not None:
            norms = {name: norm_for_clipping(gradient) for part in parts() for name, gradient in part.items()}
            factor = clipping_factor([norms[name] for name in self._weights if name in norms], max_norm)
        for part in parts():
            if factor is not None:
                scale(part.values(), factor)
            with self._inner.wrapped.scaling_lr(lr_scale):
                self._inner.step(part)


class _StoredSlots(Slots):
    def __init__(self, buffers: Named, frozen: list[str]) -> None:
        self._buffers, self.frozen = dict(sorted(buffers.items())), frozenset(frozen)

    def read(self) -> dict[str, torch.Tensor]:
        return dict(self._buffers)

    def names(self) -> set[str]:
        return set(self._buffers)

    def reshape(self, like: Named) -> None:
        self._buffers |= {name: torch.zeros_like(like[name]) for name in like.keys() & self._buffers.keys()}


def _has_known_optimizers(snapshot: Mapping[str, Any]) -> bool:
    optimizers = snapshot.get("recipe", {}).get("optimizers")
    return bool(optimizers) and all(recipe["class"] in _CLASSES for recipe in optimizers)


def _build_optimizers(snapshot: Tree) -> InnerOptimizer:
    parameters = {name: torch.nn.Parameter(weight) for name, weight in snapshot["weights"].items()}
    optimizers = []
    for recipe in snapshot["recipe"]["optimizers"]:
        groups = [{"params": [parameters[name] for name in names]} for names in recipe["groups"]]
        optimizers.append(_CLASSES[recipe["class"]](groups, **{"fused": True} if recipe["fused"] else {}))
    inner = InnerOptimizer(WrappedOptimizers(optimizers, []), Weights(parameters))
    inner.restore(snapshot["inner"], {})
    return inner
