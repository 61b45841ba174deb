"""A copy of all that is equal on a run's trainers: weights, buffers and optimizer state.

- A step is a function of the replica and of the step's plan and mean alone, so equal histories mean equal state.
- A replica that may have drifted from the others gives up its history, so that it must catch up.
"""

import abc
import logging
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from averager.compression.compressors.base import Named, Payload, shapes_of
from averager.compression.finite import require_finite
from averager.errors import ConfigError, MismatchError, NonFiniteError
from averager.replica.buffers import Buffers
from averager.replica.documents import Document, plain_copy, plain_part
from averager.replica.drift import DriftDetector
from averager.replica.histories import ancestry_of, extended, history_as_tree, history_from_tree
from averager.replica.inner import InnerOptimizer
from averager.replica.readings import Readings
from averager.replica.sketch import sketch
from averager.replica.steps import CommittedStep
from averager.replica.weights import Weights
from averager.text import list_names
from averager.wire import pb
from averager.wire.history import history_after, revised
from averager.wire.manifests import require_same_model
from averager.wire.step_metadata import StepMetadata, distance, holds_nan

logger = logging.getLogger("averager")

Tree = dict[str, Any]

_LARGEST_GAP_OF_EFFECTS = 5e-2  # they may follow weights that have drifted, or be rounded to bf16


class Replica(abc.ABC):
    """Subclasses say what a step makes of the mean."""

    steps_between_sketches: int

    def __init__(self, weights: Weights, buffers: Buffers, inner: InnerOptimizer) -> None:
        self.weights, self.buffers, self.inner = weights, buffers, inner
        self.outer_state: dict[str, torch.Tensor] = {}  # any further tensors, one for each weight
        self.history, self.ancestry, self.readings = pb.History(), "", Readings()
        self.is_disowned = False
        self.restoration = object()  # a new one whenever a snapshot replaces everything
        self.watches_drift = True  # off while nobody could send better weights
        self._drift = DriftDetector(is_elementwise=True)

    @property
    def shared_weights(self) -> dict[str, torch.Tensor]:
        """As of the last step."""
        return self.weights.values

    @abc.abstractmethod
    def _update(self, settings: Tree, means: Named, lr_scale: float) -> None:
        """Moves the shared weights by the means, which it may overwrite."""

    def start_history(self) -> None:
        """Its id is a hash of the state, so that trainers that start alike have nothing to fetch."""
        state: list[Any] = [self.shared_weights, self.buffers.as_of_last_step, plain_part(self.inner.state())]
        if further := self.inner.further_state():  # the first release hashed none
            state.append(further)
        self.history = pb.History(id=Document(state).digest()[:16])

    def apply(self, step: CommittedStep, mean: Payload, own_sketch: Sequence[float] = ()) -> bool:
        """Takes a step, whose mean has been expanded. Returns false if this replica turns out to have drifted.

        `own_sketch` is the one that it offered for this step, if any.
        """
        metadata, unused = step.metadata, mean.names_in(step.plan.step.unused)
        self.inner.require_same_groups(metadata.group_digests, "the run")
        gap = distance(metadata.sketch, own_sketch or sketch(self.shared_weights.values())) if metadata.sketch else 0.0
        self._require_same_step_effects(metadata)
        self.buffers.apply(mean.exact, unused, metadata.counters)
        used = {name: tensor for name, tensor in mean.tensors.items() if name not in unused}
        self._update(metadata.settings, used, step.lr_scale)
        self.history = history_after(step.plan, self.history)
        self.ancestry, self.readings = extended(self.ancestry, self.history), self.readings.after(step.plan.step)
        is_comparable = self.watches_drift and metadata.sketch and math.isfinite(metadata.sketch[0])
        if not (is_comparable and self._drift.observe(gap)):
            return True
        logger.warning("This trainer's weights have drifted from the run's by about %.1e, and will be reloaded.", gap)
        self.disown_history()
        return False

    def disown_history(self) -> None:
        """Falls just short of the head, with an id that no donor knows, and so is sent a snapshot."""
        history = self.history
        short = pb.History(samples=max(history.samples - 1, 0), step=history.step, id=secrets.token_bytes(16))
        self.history, self.is_disowned = revised(short, origin=history.origin, era=history.era), True

    def snapshot(self, *, weights_only: bool = False) -> Tree:
        weights = {
            "history": history_as_tree(self.history),
            "weights": plain_copy(self.shared_weights),
            "buffers": plain_copy(self.buffers.as_of_last_step),
        }
        if weights_only:
            return weights
        return weights | {
            "ancestry": self.ancestry,
            "outer": plain_copy(self.outer_state),
            "learned": sorted(self.buffers.baseline.learned),
            "inner": self.inner.snapshot(),
            **self.readings.as_tree(),
        }

    def check(self, snapshot: Mapping[str, Any]) -> pb.History:
        """Raises for anything that would stop `restore` halfway."""
        require_same_model(shapes_of(snapshot["weights"]), shapes_of(self.shared_weights))
        if bool(snapshot["outer"]) != bool(self.outer_state):
            raise MismatchError("The state is for the other one of SwarmOptimizer and DiLoCo.")
        require_same_model(shapes_of(snapshot["outer"]), shapes_of(self.outer_state))
        self.buffers.check(snapshot["buffers"], snapshot.get("learned", ()))
        self.inner.check(snapshot["inner"])
        ancestry_of(snapshot)
        Readings.of(snapshot)
        return history_from_tree(snapshot["history"])

    def restore(self, snapshot: Mapping[str, Any], *, keep_inner: bool = False) -> None:
        """The snapshot's optimizer state is not copied, so the caller must not use it again."""
        history = self.check(snapshot)
        if not keep_inner:
            self.inner.restore(snapshot["inner"], {name: weight.dtype for name, weight in snapshot["weights"].items()})
        copy_into(self.shared_weights, snapshot["weights"])
        copy_into(self.outer_state, snapshot["outer"])
        self.weights.write_back()
        self.buffers.restore(snapshot["buffers"], snapshot.get("learned", ()))
        self.inner.enter_train_mode()  # the first release saved whichever mode it was in
        self.history, self.ancestry, self.is_disowned = history, ancestry_of(snapshot), False
        self.readings, self.restoration = Readings.of(snapshot), object()

    def step_effects(self) -> list[float] | None:
        """A sketch of the buffers that the optimizer or its hooks changed in the last step, if that is known."""
        names, copies = self.buffers.changed_by_step, self.buffers.baseline.copies
        return None if names is None else sketch(copies[name] for name in names)

    def _require_same_step_effects(self, metadata: StepMetadata) -> None:
        own, theirs = self.step_effects(), metadata.step_effects
        if own and theirs and distance(theirs, own) > _LARGEST_GAP_OF_EFFECTS:
            names = list_names(self.buffers.changed_by_step or []) or "a buffer"
            raise ConfigError(
                f"The inner optimizer or a hook on it changes {names} differently on each trainer. Every trainer "
                "needs the same hooks and dtypes, and all that they read must be in the model's state_dict()."
            )


def copy_into(destination: Mapping[str, torch.Tensor], source: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in source.items():
        destination[name].copy_(tensor)


def require_no_nan(snapshot: Mapping[str, Any], own_buffers: Named) -> None:
    """For a snapshot from another trainer, whose NaN must not spread.

    All but weights may be infinite on purpose, and a buffer may hold NaN if this model's own does.
    """
    require_finite(snapshot["weights"], "The snapshot's weight")
    with_nan = [name for name, buffer in snapshot["buffers"].items() if holds_nan(buffer)]
    if holds_nan([snapshot["outer"], snapshot["inner"]]) or not all(holds_nan(own_buffers.get(n)) for n in with_nan):
        raise NonFiniteError("the snapshot's optimizer or buffers hold NaN")
