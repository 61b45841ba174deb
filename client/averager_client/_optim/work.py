"""What a trainer has done since the run's last step, beside its replica."""

import abc
import functools
import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from averager.compression.compressors.base import Named, Payload
from averager.replica.documents import plain_copy
from averager.replica.inner import InnerOptimizer, WrappedOptimizers
from averager.replica.replica import Replica, Tree, copy_into
from averager.replica.sketch import sketch
from averager.replica.steps import CommittedStep
from averager.replica.weights import Weights, float32_zeros
from averager.wire import pb
from averager.wire.step_metadata import StepMetadata, distance
from averager_client._link.background import uninterrupted
from averager_client._optim.state.buffers import buffers_of
from averager_client._optim.state.parameters import FixedParameters, require_values, split_parameters

logger = logging.getLogger("averager")

_ROUNDING_16_BIT = 2e-2  # bf16 is off by up to 0.4%, and a sketch only estimates


class Work(abc.ABC):
    """Subclasses say what a batch adds, and what the trainer contributes."""

    replica_type: type[Replica]

    def __init__(self, model: torch.nn.Module, wrapped: WrappedOptimizers) -> None:
        trainable, self._frozen = split_parameters(model, wrapped)
        require_values(trainable)
        weights = Weights(trainable)
        self.replica = self.replica_type(weights, buffers_of(model), InnerOptimizer(wrapped, weights))
        self.fixed_parameters = FixedParameters(wrapped, trainable, self._frozen)
        self.pending = float32_zeros(trainable)  # what is sent, and then the mean
        self.samples = 0
        self.used: set[str] = set()  # parameters that had a gradient in those samples
        self.changed = threading.Condition()  # held while the state changes, since a donor reads from another thread
        self._has_warned_of_frozen = False

    @abc.abstractmethod
    def add_batch(self, gradients: Named | None, samples: int) -> None:
        """`gradients` is None for a batch that was dropped."""

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.changed, uninterrupted(), torch.no_grad():
            yield
            self.changed.notify_all()

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: p.grad for name, p in self.replica.weights.parameters.items() if p.grad is not None}

    def contribution(self) -> Payload:
        return Payload(self.pending, self.replica.buffers.statistics())

    def propose(self, payload: Payload, settings: Tree) -> pb.Step:
        replica, metadata = self.replica, StepMetadata(settings, self.replica.buffers.counters())
        if "groups" in settings:
            metadata = metadata._replace(group_digests=replica.inner.group_digests)
        if replica.history.step % replica.steps_between_sketches == 0:
            metadata = metadata._replace(sketch=sketch(replica.shared_weights.values()), frozen=self._frozen_sketch)
        unused = (payload.tensors.keys() - self.used) | replica.buffers.unchanged()
        return pb.Step(history=replica.history, note=metadata.encode(), unused=payload.bits_of(unused))

    def apply(self, step: CommittedStep, mean: Payload) -> bool:
        """As `Replica.apply`, after which the work starts again from nothing."""
        frozen = () if self._has_warned_of_frozen else step.metadata.frozen
        if frozen and (gap := distance(frozen, self._frozen_sketch)) > _ROUNDING_16_BIT:
            self._has_warned_of_frozen = True
            advice = "They never travel, so check that every trainer loads the same base model."
            logger.warning("This trainer's frozen weights differ from the run's by about %.0f%%. %s", 100 * gap, advice)
        self.samples, self.used = 0, set()
        return self.replica.apply(step, mean)

    def forget(self) -> None:
        self.samples, self.used = 0, set()
        self.replica.buffers.roll_back()

    def adopt(self, snapshot: Mapping[str, Any]) -> None:
        """Restores the replica. The work survives only at the start of a run, from the same weights to rounding."""
        replica, own_buffers = self.replica, self.replica.buffers.changes()
        is_start, own = not (replica.check(snapshot).samples or replica.history.samples), replica.shared_weights
        theirs = (snapshot["weights"][name] for name in own)
        survives = is_start and distance(sketch(theirs), sketch(own.values())) < _ROUNDING_16_BIT
        replica.restore(snapshot)
        if survives:
            replica.buffers.write(own_buffers)
        else:
            self.forget()

    def save(self) -> Tree:
        buffers, tensors = plain_copy(self.replica.buffers.current()), plain_copy(self._tensors if self.samples else {})
        return {"samples": self.samples, "used": sorted(self.used), "buffers": buffers, "tensors": tensors}

    def load(self, saved: Mapping[str, Any]) -> None:
        self.samples, self.used = saved["samples"], set(saved["used"])
        self.replica.buffers.write(saved["buffers"])
        copy_into(self._tensors, saved["tensors"])

    @property
    def _tensors(self) -> Named:
        """Those that hold the work between steps."""
        return self.pending

    @functools.cached_property
    def _frozen_sketch(self) -> list[float]:
        return sketch(self._frozen.values())
