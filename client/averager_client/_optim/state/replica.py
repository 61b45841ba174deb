"""One trainer's copy of a run's state. A step is a function of that state and of a round's outcome alone."""

import abc
import logging
import math
import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from averager.errors import ConfigError
from averager.replica.documents import Document, plain_copy
from averager.replica.sketch import sketch
from averager.swarm.planning.heads import history_after
from averager.wire import pb
from averager.wire.step_metadata import DRIFT, distance, holds_nan, read_note, write_note
from averager_client._link.background import uninterrupted
from averager_client._optim.state.buffers import Buffers
from averager_client._optim.state.inner import Inner
from averager_client._optim.state.weights import Weights, split_parameters
from averager_client._rounds.inputs import require_finite
from averager_client._rounds.sequence import Load, bits_of, names_of, require_same_model, shapes_of

logger = logging.getLogger("averager")

Tree = dict[str, Any]

_ROUNDING_16_BIT = 2e-2  # bf16 is off by up to 0.4%, and a sketch only estimates


class Replica(abc.ABC):
    """Subclasses say what a trainer contributes, and what a step makes of the mean."""

    steps_between_sketches: int

    def __init__(self, model: torch.nn.Module, inner: torch.optim.Optimizer, scheduler: LRScheduler | None) -> None:
        trainable, frozen = split_parameters(model, inner)
        self.weights = Weights(trainable)
        self.inner = Inner(inner, scheduler, self.weights)
        self.buffers = Buffers(model)
        self.pending = {
            name: torch.zeros(p.shape, dtype=torch.float32, device=p.device) for name, p in trainable.items()
        }
        self.samples = 0  # behind what is pending
        self.used: set[str] = set()  # parameters that had a gradient in those samples
        self.history = pb.History()
        self.changed = threading.Condition()  # held while the state changes, since a donor reads from another thread
        optimized = {id(parameter) for group in inner.param_groups for parameter in group["params"]}
        self._frozen = frozen
        self._thawable = {name: parameter for name, parameter in frozen.items() if id(parameter) in optimized}
        self._frozen_sketch: list[float] | None = None
        self._warned_of_frozen = False

    @property
    @abc.abstractmethod
    def shared_weights(self) -> dict[str, torch.Tensor]:
        """The weights that are equal on all trainers, as of the last step."""

    @abc.abstractmethod
    def _settings(self) -> Tree:
        """The hyper-parameters that travel with a step."""

    @abc.abstractmethod
    def _update(self, settings: Tree, used: list[str]) -> None:
        """Moves the shared weights by the mean, which is in `pending`."""

    def contribution(self) -> Load:
        return Load(self.pending, self.buffers.statistics())

    def forget_own_work(self) -> None:
        self.samples, self.used = 0, set()
        self.buffers.roll_back()

    def outer_state(self) -> dict[str, torch.Tensor]:
        """Any further tensors, one a parameter, that are equal on all trainers."""
        return {}

    def start_history(self) -> None:
        """A hash, so that trainers that start from equal weights have nothing to fetch."""
        state = [self.shared_weights, self.buffers.agreed, plain_copy(self.inner.state())]
        self.history = pb.History(id=Document(state).digest()[:16])

    def gradients(self) -> dict[str, torch.Tensor]:
        for name, parameter in self._thawable.items():
            if parameter.requires_grad and parameter.grad is not None:
                raise ConfigError(
                    f"Parameter {name!r} was frozen when training began. Make a new optimizer to train it."
                )
        return {name: p.grad for name, p in self.weights.parameters.items() if p.grad is not None}

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.changed, uninterrupted(), torch.no_grad():
            yield
            self.changed.notify_all()

    # Steps.

    def propose(self, load: Load) -> pb.Step:
        note: Tree = {"settings": self._settings(), "counters": self.buffers.counters()}
        if self.history.step % self.steps_between_sketches == 0:
            note |= {"sketch": sketch(self.shared_weights.values()), "frozen": self._sketch_frozen()}
        unused = (load.tensors.keys() - self.used) | self.buffers.unchanged()
        bits = bits_of(unused, [*load.tensors, *load.exact])
        return pb.Step(history=self.history, note=write_note(note), unused=bits)

    def apply(self, plan: pb.Plan, load: Load) -> bool:
        """Takes the step whose mean is in `load`. Returns false if this replica turns out to have drifted."""
        note = read_note(plan.step.note)
        unused = names_of(plan.step.unused, [*load.tensors, *load.exact])
        in_step = self._compare(note)
        self._update(note["settings"], [name for name in load.tensors if name not in unused])
        self.buffers.apply(load.exact, unused, note["counters"])
        self.samples, self.used = 0, set()
        self.history = history_after(plan)
        if not in_step:
            self.disown_history()
        return in_step

    def disown_history(self) -> None:
        """Falls just short of the head, with an id that no donor knows, and so is sent a snapshot."""
        history = self.history
        self.history = pb.History(samples=max(history.samples - 1, 0), step=history.step, id=secrets.token_bytes(16))

    def _compare(self, note: Tree) -> bool:
        if "sketch" not in note:
            return True
        if not self._warned_of_frozen and (gap := distance(note["frozen"], self._sketch_frozen())) > _ROUNDING_16_BIT:
            self._warned_of_frozen = True
            logger.warning(
                "This trainer's frozen weights differ from the run's by about %.0f%%. They never travel, so check "
                "that every trainer loads the same base model.",
                100 * gap,
            )
        gap = distance(note["sketch"], sketch(self.shared_weights.values()))
        if gap <= DRIFT or not math.isfinite(note["sketch"][0]):
            return True
        logger.warning("This trainer's weights have drifted from the run's by about %.1e, and will be reloaded.", gap)
        return False

    def _sketch_frozen(self) -> list[float]:
        if self._frozen_sketch is None:
            self._frozen_sketch = sketch(self._frozen.values())
        return self._frozen_sketch

    # Snapshots.

    def snapshot(self) -> Tree:
        """A copy of all that is equal on the trainers at this history."""
        history = self.history
        return {
            "history": {"samples": history.samples, "step": history.step, "id": history.id.hex()},
            "weights": plain_copy(self.shared_weights),
            "outer": plain_copy(self.outer_state()),
            "buffers": plain_copy(self.buffers.agreed),
            "inner": self.inner.snapshot(),
        }

    def check(self, snapshot: Mapping[str, Any]) -> pb.History:
        """Raises for anything that would stop `restore` halfway."""
        require_same_model(shapes_of(snapshot["weights"]), shapes_of(self.shared_weights))
        require_same_model(shapes_of(snapshot["outer"]), shapes_of(self.outer_state()))
        shapes_of(snapshot["buffers"])
        self.inner.check(snapshot["inner"])
        history = snapshot["history"]
        return pb.History(samples=history["samples"], step=history["step"], id=bytes.fromhex(history["id"]))

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Takes over the snapshot's tensors. Own work survives only if it began from the same weights, to rounding."""
        history = self.check(snapshot)
        keeps_work = not (history.samples or self.history.samples) and self._rounds_to(snapshot["weights"])
        own_buffers = self.buffers.changes()
        self.inner.restore(snapshot["inner"])
        copy_into(self.shared_weights, snapshot["weights"])
        copy_into(self.outer_state(), snapshot["outer"])
        self.weights.publish()
        self.buffers.restore(snapshot["buffers"])
        self.history = history
        if keeps_work:
            self.buffers.write(own_buffers)
        else:
            self.forget_own_work()

    def _rounds_to(self, weights: Mapping[str, torch.Tensor]) -> bool:
        own = self.shared_weights
        return distance(sketch(weights[name] for name in own), sketch(own.values())) < _ROUNDING_16_BIT

    def own_work(self) -> Tree:
        """A copy of what this trainer has done since the last step."""
        return {"samples": self.samples, "used": sorted(self.used), "buffers": plain_copy(self.buffers.current)}

    def restore_own_work(self, work: Mapping[str, Any]) -> None:
        self.samples, self.used = work["samples"], set(work["used"])
        self.buffers.write(work["buffers"])


def copy_into(destination: Mapping[str, torch.Tensor], source: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in source.items():
        destination[name].copy_(tensor)


def require_sound(snapshot: Mapping[str, Any]) -> None:
    """For one from another trainer, whose NaN must not spread. All but weights may be infinite on purpose."""
    require_finite(snapshot["weights"], "The snapshot's weight")
    if holds_nan([snapshot["outer"], snapshot["inner"], snapshot["buffers"]]):
        raise ValueError("the snapshot's optimizer or buffers hold NaN")
