"""What a trainer has done since the run's last step, beside its replica."""

import abc
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from averager.compression.compressors.base import Named, Payload
from averager.replica.buffers import BufferContribution, Buffers
from averager.replica.buffers.slots import short_id
from averager.replica.documents import plain_copy
from averager.replica.inner import WrappedOptimizers
from averager.replica.replica import Replica, Tree
from averager.replica.sketch import sketch
from averager.replica.steps import CommittedStep
from averager.replica.weights import Weights
from averager.wire import pb
from averager.wire.step_metadata import StepMetadata, distance
from averager_client._link.background import uninterrupted
from averager_client._optim.state.buffers import ModuleSlots
from averager_client._optim.state.frozen import ROUNDING_16_BIT, FrozenWeights
from averager_client._optim.state.names import buffer_names, parameter_names
from averager_client._optim.state.other_runs import without_their_parameters
from averager_client._optim.state.outside import OutsideState
from averager_client._optim.state.parameters import FixedParameters, require_values, split_parameters
from averager_client._optim.team import Team
from averager_client._rounds.context import TrainerContext


class Work(abc.ABC):
    """Subclasses say what a batch adds, and what the trainer contributes."""

    replica_type: type[Replica]
    steps_locally = False  # if so, the inner optimizer's state is part of the work

    def __init__(self, model: torch.nn.Module, wrapped: WrappedOptimizers, trainer: TrainerContext, team: Team) -> None:
        trainable, frozen = split_parameters(model, wrapped)
        require_values(trainable)
        self.fixed_parameters = FixedParameters(wrapped, trainable, frozen)
        self._frozen = FrozenWeights(frozen, team.whole)
        watched, placement = without_their_parameters(frozen, trainer.link), team.placement
        weights = Weights(trainable, placement, has_masters=not (self.steps_locally and placement.is_offloaded))
        self.replica = self.replica_type(weights, Buffers(ModuleSlots(model, watched)), team.inner_optimizer(weights))
        self._outside, self._model, self._rank = OutsideState(model, watched), model, trainer.compression.rank
        self._parameter_names = parameter_names(model)  # now, since FSDP2 swaps parameters during a forward pass
        self.pending = placement.zeros(trainable)  # what is sent, and then the mean
        self.samples = 0
        self.used: set[str] = set()  # parameters that had a gradient in those samples
        self.expected_tables: set[int] = set()  # those that other trainers have changed, or probably will
        self._is_median = trainer.reduction != pb.REDUCTION_MEAN  # for buffers, which are never clipped
        self._offered = BufferContribution({}, {}, set(), set())
        self.changed = threading.Condition()  # held while the state changes, since a donor reads from another thread

    @abc.abstractmethod
    def add_batch(self, gradients: Named | None, samples: int) -> None:
        """`gradients` is None for a batch that was dropped."""

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.changed, uninterrupted(), torch.no_grad():
            yield
            self.changed.notify_all()

    def adopt_edits(self) -> None:
        """Before each batch."""
        self.replica.weights.adopt_edits()

    def contribution(self) -> Payload:
        self._offered = self.replica.buffers.contribute(self.expected_tables, is_median=self._is_median)
        self._outside.check(self._offered.changed)
        return Payload(self.pending, self._offered.exact)

    def payload(self, table_ids: Collection[int]) -> Payload:
        """Room for the mean of a step with these tables."""
        return Payload(self.pending, self.replica.buffers.room_for_means(table_ids))

    def propose(self, payload: Payload, settings: Tree) -> pb.Step:
        """For the last `contribution`."""
        replica, offered = self.replica, self._offered
        metadata = StepMetadata(settings, offered.counters, step_effects=replica.step_effects())
        if "groups" in settings:
            metadata = metadata._replace(group_digests=replica.inner.group_digests)
        if replica.history.step % replica.steps_between_sketches == 0:
            metadata = metadata._replace(sketch=sketch(replica.shared_weights.values()), frozen=self._frozen.sketch)
        unused = payload.bits_of(payload.everything.keys() - self.used - offered.changed)
        return pb.Step(history=replica.history, note=metadata.encode(), unused=unused, tables=sorted(offered.table_ids))

    def apply(self, step: CommittedStep, mean: Payload) -> bool:
        """As `Replica.apply`, after which the work starts again from nothing."""
        buffers, unchanged = self.replica.buffers, mean.names_in(step.plan.step.unused)
        if self.samples:
            buffers.require_integers_agree(mean.exact, self._offered.changed)
        self.expected_tables = {short_id(name) for name in mean.exact.keys() - unchanged} & set(step.plan.step.tables)
        self._frozen.compare(step.metadata.frozen, shared=buffers.baseline.learned)
        self.samples, self.used = 0, set()
        return self.replica.apply(step, mean)

    def forget(self) -> None:
        self.samples, self.used = 0, set()
        self.replica.buffers.roll_back()

    def adopt(self, snapshot: Mapping[str, Any]) -> None:
        """Restores the replica. The work survives only at the start of a run, from the same weights to rounding."""
        replica, own_buffers = self.replica, {n: b.clone() for n, b in self.replica.buffers.own_work().items()}
        is_start, own = not (replica.check(snapshot).samples or replica.history.samples), replica.shared_weights
        theirs = (snapshot["weights"][name] for name in own)
        survives = is_start and distance(sketch(theirs), sketch(own.values())) < ROUNDING_16_BIT
        replica.restore(snapshot, keep_inner=survives and self.steps_locally)
        if survives:
            replica.buffers.write(own_buffers)
        else:
            self.forget()

    def notes_for_keepers(self) -> Tree:
        """What a snapshot also holds, so that steps can be applied to it and its weights named without the model."""
        frozen, optimizers = self.replica.buffers.frozen_and_learned, self.replica.inner.recipe()
        return {
            "names": self._parameter_names | buffer_names(self._model),
            "recipe": {"rank": self._rank, "frozen": frozen, "optimizers": optimizers},
        }

    def save(self) -> Tree:
        buffers, tensors = plain_copy(self.replica.buffers.own_work()), self._copy_tensors() if self.samples else {}
        return {"samples": self.samples, "used": sorted(self.used), "buffers": buffers, "tensors": tensors}

    def load(self, saved: Mapping[str, Any]) -> None:
        self.samples, self.used = saved["samples"], set(saved["used"])
        self.replica.buffers.write(saved["buffers"])
        if saved["tensors"]:
            self._load_tensors(saved["tensors"])

    @abc.abstractmethod
    def _copy_tensors(self) -> Named:
        """Those that hold the work between steps, on the host."""

    @abc.abstractmethod
    def _load_tensors(self, tensors: Named) -> None: ...
