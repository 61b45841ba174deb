"""What all kinds of work have in common. Here a step takes all of it, and nothing happens while the step travels."""

import abc
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from averager.compression.compressors.base import Named, Payload, shapes_of
from averager.replica.buffers import BufferContribution, Buffers
from averager.replica.buffers.slots import short_id
from averager.replica.documents import plain_copy
from averager.replica.fragments import fragment_at
from averager.replica.inner import WrappedOptimizers
from averager.replica.readings import metrics_as_tree, metrics_from_tree
from averager.replica.replica import Replica, Tree
from averager.replica.sketch import sketch
from averager.replica.steps import CommittedStep
from averager.replica.weights import Weights
from averager.wire import pb
from averager.wire.manifests import require_same_model
from averager.wire.metrics import combined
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
    is_carried_over = False  # from one step to the next
    fragments = 1
    metrics: Sequence[pb.Metric] = ()  # of its `samples`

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
        self.samples = self.last_batch = 0  # the latter's samples
        self.is_loaded = False  # from a checkpoint, so a step that it has missed may hold some of this work
        self.used: set[str] = set()  # parameters that had a gradient in those samples
        self.sparse_errors: Callable[[], Named] = dict  # the error buffer, under top-k
        self.expected_tables: set[int] = set()  # those that other trainers have changed, or probably will
        self._is_median = trainer.reduction != pb.REDUCTION_MEAN  # for buffers, which are never clipped
        self._offered = BufferContribution({}, {}, set(), set())
        self._offered_samples = 0
        self._offered_sketch: Sequence[float] = ()
        self.changed = threading.Condition()  # held while the state changes, since a donor reads from another thread

    @property
    def held_samples(self) -> int:
        """With any that it has offered, and that no step holds yet."""
        return self.samples

    def add_batch(self, gradients: Named | None, samples: int) -> None:
        """`gradients` is None for a batch that was dropped."""
        self.last_batch = samples

    def add_metrics(self, metrics: Iterable[pb.Metric]) -> None:
        self.metrics = combined([*self.metrics, *metrics])

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.changed, uninterrupted(), torch.no_grad():
            yield
            self.changed.notify_all()

    def adopt_edits(self) -> None:
        """Before each batch."""
        self.replica.weights.adopt_edits()

    def undo_poison(self) -> None:
        """After a batch with NaN."""
        self.replica.buffers.roll_back_poisoned({})

    def contribution(self) -> Payload:
        tensors = self._outgoing()
        self._offered = self.replica.buffers.contribute(self.expected_tables, is_median=self._is_median)
        self._outside.check(self._offered.changed)
        return Payload(tensors, self._offered.exact)

    def payload(self, step: int, table_ids: Collection[int]) -> Payload:
        """Room for the mean of the step after this many, with these tables."""
        return Payload(fragment_at(step, self.pending, self.fragments), self.replica.buffers.room_for_means(table_ids))

    def propose(self, payload: Payload, settings: Tree) -> pb.Step:
        """For the last `contribution`."""
        replica, offered = self.replica, self._offered
        metadata = StepMetadata(settings, offered.counters, step_effects=replica.step_effects())
        if "groups" in settings:
            metadata = metadata._replace(group_digests=replica.inner.group_digests)
        if replica.history.step % (replica.steps_between_sketches * self.fragments) == 0:
            metadata = metadata._replace(sketch=sketch(replica.shared_weights.values()), frozen=self._frozen.sketch)
        unused = payload.bits_of(payload.everything.keys() - self.used - offered.changed)
        step = pb.Step(history=replica.history, note=metadata.encode(), unused=unused, tables=sorted(offered.table_ids))
        step.fragments = self.fragments if self.fragments > 1 else 0
        step.metrics.extend(self.metrics if self.samples else ())
        self._offered_samples, self._offered_sketch = self.samples, metadata.sketch
        return step

    def set_aside(self) -> None:  # noqa: B027
        """Its last `contribution` is on its way."""

    def pass_over(self) -> None:  # noqa: B027
        """No trainer had anything to contribute."""

    @contextmanager
    def making_way(self, *, is_own: bool) -> Iterator[None]:
        """Around writing a step's mean and applying it. An own step is one that holds the last `contribution`."""
        if not is_own:
            self.forget()
        self.is_loaded = False
        yield
        self.samples, self.used, self.metrics = 0, set(), ()

    def apply(self, step: CommittedStep, mean: Payload, *, is_own: bool) -> bool:
        """As `Replica.apply`."""
        buffers, unchanged = self.replica.buffers, mean.names_in(step.plan.step.unused)
        if is_own and self._offered_samples:
            buffers.require_integers_agree(mean.exact, self._offered.changed)
        self.expected_tables = {short_id(name) for name in mean.exact.keys() - unchanged} & set(step.plan.step.tables)
        self._frozen.compare(step.metadata.frozen, shared=buffers.baseline.learned)
        return self.replica.apply(step, mean, self._offered_sketch if is_own else ())

    def forget(self) -> None:
        self.samples, self.used, self.metrics, self.is_loaded = 0, set(), (), False
        self._offered_samples, self._offered_sketch = 0, ()
        self.replica.buffers.roll_back()

    def show_shared(self) -> Callable[[], None]:
        """Gives the model the run's weights and buffers. Returns the function that gives it its own again."""
        buffers = self.replica.buffers
        own = buffers.baseline.copies | plain_copy(buffers.own_work())
        buffers.roll_back()
        return lambda: buffers.write(own)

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
        buffers, used = plain_copy(self.replica.buffers.own_work()), sorted(self._held_names)
        tensors = self._copy_tensors() if self.held_samples or used else {}
        metrics = metrics_as_tree(self._held_metrics)
        return {"samples": self.held_samples, "used": used, "buffers": buffers, "tensors": tensors, "metrics": metrics}

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raises for anything that would stop `load`."""
        metrics_from_tree(saved.get("metrics", ()))
        if saved["samples"] or saved["tensors"]:
            require_same_model(shapes_of(saved["tensors"]), shapes_of(self.pending))

    def load(self, saved: Mapping[str, Any]) -> None:
        self.samples, self.used, self.is_loaded = saved["samples"], set(saved["used"]), True
        self.metrics = metrics_from_tree(saved.get("metrics", ()))
        self.replica.buffers.write(saved["buffers"])
        if saved["tensors"]:
            self._load_tensors(saved["tensors"])

    @property
    def _held_names(self) -> set[str]:
        return self.used

    @property
    def _held_metrics(self) -> Sequence[pb.Metric]:
        return self.metrics

    @abc.abstractmethod
    def _outgoing(self) -> Named:
        """The tensors to contribute."""

    @abc.abstractmethod
    def _copy_tensors(self) -> Named:
        """Those that hold the work between steps, on the host."""

    @abc.abstractmethod
    def _load_tensors(self, tensors: Named) -> None: ...
