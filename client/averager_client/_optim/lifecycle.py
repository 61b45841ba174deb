"""A replica's life in an optimizer: its start on first use, batches, loading and saving.

Among several ranks only the first one's is ever used.
"""

import gc
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from averager.compression.compressors.base import shapes_of
from averager.errors import ConfigError, MismatchError, NonFiniteError, RunEnded
from averager.replica.answers import checking
from averager.replica.inner import WrappedOptimizers
from averager.replica.replica import Replica, Tree
from averager.wire import pb
from averager_client._optim import checkpoint
from averager_client._optim.catch_up.other_lineage import fetch_without_lineage
from averager_client._optim.saver import Saved, Saver
from averager_client._optim.state import other_runs
from averager_client._optim.state.buffers import InitialBuffers, ModuleSlots
from averager_client._optim.state.lazy import lazy_among, require_fit, shaped_like
from averager_client._optim.state.parameters import Parameters, split_parameters
from averager_client._optim.stepper import ReadSettings, Stepper
from averager_client._optim.team import Progress, Team
from averager_client._optim.views import Views
from averager_client._optim.work import Work
from averager_client._rounds.context import TrainerContext
from averager_client._rounds.keys import KeyState

logger = logging.getLogger("averager")

W = TypeVar("W", bound=Work)


@dataclass(frozen=True)
class Method(Generic[W]):
    """What sets `SwarmOptimizer` and `DiLoCo` apart."""

    kind: str
    terms: str
    constants: pb.Training
    new_work: Callable[[], W]
    settings: ReadSettings
    advance: Callable[[W, Stepper], None]
    overlaps: bool


class Lifecycle(Generic[W]):
    def __init__(
        self, model: torch.nn.Module, wrapped: WrappedOptimizers, trainer: TrainerContext, team: Team, method: Method[W]
    ) -> None:
        self._model, self._wrapped, self._trainer, self._team, self._method = model, wrapped, trainer, team, method
        self._initial_buffers = InitialBuffers(model, split_parameters(model, wrapped)[1])
        other_runs.register(trainer.link, wrapped)
        self._key = KeyState(trainer.compression)
        self.started: tuple[W, Stepper] | None = None
        self.views = Views(wrapped, lambda: self.started[0] if self.started else None)
        self._is_replaced = self._has_checked_state = False
        if trainer.stop_optimizer is not None:
            trainer.stop_optimizer()
        trainer.stop_optimizer = self._mark_replaced
        trainer.cursors = lambda: self.started[0].replica.readings.cursors if self.started else ()
        self._saver = Saver(self._trainable, self._copy_for_saver, self._restore)

    def report(self) -> tuple[Progress, Replica | None]:
        shown = Progress(is_evaluating=self.views.is_evaluating, shows_shared=self.views.shared_blocks > 0)
        if self.started is None:
            return shown, None
        replica, result = self.started[0].replica, self.started[1].last_result
        shown = shown._replace(step=replica.history.step, samples=replica.history.samples, last_result=result)
        return shown._replace(metrics=replica.readings.means), replica

    def prepare_for_closure(self) -> None:
        self._wake()
        self._start()

    def take_batch(self, samples: list[int]) -> None:
        """`samples` are each rank's."""
        is_stale = self._wake()
        (work, stepper), batch = self._start(), None
        with work.changing():
            work.adopt_edits()
            try:
                if any(samples) and not is_stale:
                    batch = self._team.batch(work.replica.weights, samples)
            except NonFiniteError as error:
                logger.warning("A batch is dropped: %s.", error)
            if batch is None:
                work.undo_poison()
            work.add_batch(batch.gradients if batch else None, sum(samples))
            work.add_metrics(batch.metrics if batch else ())
        try:
            self._method.advance(work, stepper)
        except RunEnded:
            self._saver.save_now()  # the script may never close its Averager
            raise
        finally:  # it may have caught up before it failed
            self._saver.save_if_due(work.replica)
        self._warn_if_not_saveable(work)

    def sync(self) -> None:
        with self.views.as_in_training():
            self._wake()
            if self.started or not lazy_among(trainable := self._trainable()) or self._start_from_run(trainable):
                work, stepper = self._start()
                try:
                    stepper.sync()
                finally:
                    self._saver.save_if_due(work.replica)

    def count_shared_block(self, change: int) -> None:
        if not self.views.shared_blocks:
            self._saver.resume_again_if_changed()
        self.views.count_shared_block(change)

    @torch.inference_mode(False)
    def copy_state(self) -> Tree:
        is_evaluating, rank = self.views.is_evaluating, self._trainer.compression.rank
        with self._with_own_weights():
            self._saver.resume_again_if_changed()
            work = self.started[0] if self.started else self._method.new_work()
            work.fixed_parameters.check_names(self._model)
            return checkpoint.save(self._method.kind, work, self._key, rank, is_evaluating=is_evaluating)

    def load(self, state_dict: Mapping[str, Any]) -> None:
        self._saver.note_loaded(self._load(state_dict))
        self._advertise()

    def open_folder(self, root: Path) -> None:
        self._saver.open(root, self._trainer.link.trainer.run)

    def land(self, *, wait: bool) -> None:
        """For a trainer that is about to leave."""
        if self.started and self._method.overlaps:
            with self.views.as_in_training():
                self.started[1].land_before_leaving(wait=wait, apply=not self._saver.has_other_weights())
                self._saver.note_step(self.started[0].replica)

    def call_off(self) -> None:
        if self.started:
            self.started[1].call_off()

    def close_folder(self) -> None:
        self._saver.close()

    def hand_over(self) -> None:
        if self.started:
            self.started[1].hand_over()

    @property
    def _step(self) -> int:
        return self.report()[0].step

    def _load(self, state_dict: Mapping[str, Any]) -> pb.History:
        self._require_usable()
        saved = checkpoint.Checkpoint(state_dict, self._method.kind, self._trainer.compression.rank)
        with self.views.as_in_training():
            self._make_room_for(saved)
            with shaped_like(self._trainable(), saved.shapes):
                saved.check(work := self._method.new_work())
            self._drop_replica()
            saved.load_into(work, self._key)
            # Frameworks save and load a fresh optimizer before they move the model or load its weights.
            if work.replica.history.id:
                self._launch(work)
        if saved.is_evaluating:  # the script may go on to load the weights that it saved in that mode
            self.views.eval()
        return work.replica.history

    def _make_room_for(self, saved: checkpoint.Checkpoint) -> None:
        """If the state fits the present replica, that can go first, and the device need not hold two."""
        if self.started and shapes_of(self.started[0].pending) == shapes_of(self._trainable()):
            with suppress(ConfigError, MismatchError):
                saved.check(self.started[0])
                self._drop_replica()
                gc.collect()

    def _wake(self) -> bool:
        """For the first use after resuming. Returns whether the script had changed the weights meanwhile."""
        has_changed = self._saver.resume_again_if_changed()
        if self._saver.is_dormant:
            self._saver.is_dormant = False
            self._advertise()
        return has_changed

    def _advertise(self) -> None:
        """From then on others may ask for the weights."""
        if self.started and not self._saver.is_dormant:
            self.started[1].publish(confirm=False)

    def _start(self) -> tuple[W, Stepper]:
        """Done at first use, so that the model can still be moved, cast or loaded after the optimizer is made."""
        self._require_usable()
        if self.started is None:
            work = self._method.new_work()
            self._initial_buffers.hand_to(work.replica.buffers)
            with work.changing():
                work.replica.inner.enter_train_mode()
            work.replica.start_history()
            started = self._launch(work)
            self._advertise()
            return started
        self.started[0].fixed_parameters.check()
        return self.started

    def _start_from_run(self, trainable: Parameters) -> bool:
        """For lazy parameters before their first forward pass. Returns false if the run has no step to give."""
        self._require_usable()
        buffers = ModuleSlots(self._model, {}).read()
        snapshot = fetch_without_lineage(
            self._trainer, lambda s: require_fit(trainable, shapes_of(s["weights"])), buffers
        )
        if snapshot is None:
            return False
        with shaped_like(trainable, shapes_of(snapshot["weights"])):
            work = self._method.new_work()
            with checking():
                work.replica.check(snapshot)
        with work.changing():
            work.replica.restore(snapshot)
            work.forget()
        self._launch(work)
        self._advertise()
        return True

    def _trainable(self) -> Parameters:
        return split_parameters(self._model, self._wrapped)[0]

    def _launch(self, work: W) -> tuple[W, Stepper]:
        method = self._method
        terms = f"{method.terms} around {work.replica.inner.describe()}"
        self._initial_buffers.release()
        stepper = Stepper(
            self._trainer,
            work,
            self._key,
            terms,
            method.constants,
            method.settings,
            self._saver.rescue,
            overlaps=method.overlaps,
        )
        self.started = work, stepper
        return self.started

    def _copy_for_saver(self) -> Saved | None:
        if self.started is None or not self._step or self.started[0].replica.is_disowned:
            return None
        work, stepper = self.started
        if work.steps_locally and not self._team.can_gather:
            logger.warning("The other ranks have left, so the last checkpoint lacks the inner optimizer's shards.")
            return Saved(stepper.annotated(work.replica.snapshot()), {})
        rest = self.copy_state()
        rest["is_evaluating"] = False
        return Saved(stepper.annotated(rest.pop("shared")), rest)

    def _restore(self, saved: Saved, steps: Iterable[Tree]) -> None:
        bare = checkpoint.from_snapshot(saved.snapshot, self._method.kind, self._trainer.compression.rank)
        self._load(bare | saved.rest)
        self._start()[1].catch_up.replay(steps)

    def _with_own_weights(self) -> AbstractContextManager[None]:
        return self.views.as_in_training() if self.views.shared_blocks else nullcontext()

    def _warn_if_not_saveable(self, work: W) -> None:
        """Training itself needs no snapshot, so the first newcomer or checkpoint might otherwise come as a surprise."""
        if self._step and not self._has_checked_state:
            self._has_checked_state = True
            try:
                work.replica.inner.read_states()
            except ConfigError as error:
                logger.warning("%s Checkpoints and late joiners will be refused.", error)

    def _require_usable(self) -> None:
        self._trainer.link.require_open()
        if self._is_replaced:
            raise ConfigError(
                "A newer optimizer has taken over this Averager. Each optimizer needs its own, and its own run."
            )

    def _mark_replaced(self) -> None:
        self._saver.close()
        if self.started:
            self.started[1].stop()
        self._is_replaced = True

    def _drop_replica(self) -> None:
        if self.started:
            self.started[1].stop()
        self.started = None
        self._saver.forget_replica()
