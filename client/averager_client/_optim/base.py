"""What `SwarmOptimizer` and `DiLoCo` have in common: taking in batches, modes, and starting a replica on first use."""

import abc
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import torch

from averager.compression.compressors.base import shapes_of
from averager.compression.finite import require_finite
from averager.config.values import parse_choice, parse_count, parse_path
from averager.errors import ConfigError, NonFiniteError
from averager.replica.answers import checking
from averager.replica.replica import Replica, Tree
from averager.wire import pb
from averager_client._optim import checkpoint
from averager_client._optim.arguments import (
    LARGEST_BATCH,
    Folder,
    Optimizers,
    Schedulers,
    parse_samples,
    require_instance,
    wrap,
)
from averager_client._optim.catch_up.other_lineage import fetch_without_lineage
from averager_client._optim.facade import OptimizerFacade
from averager_client._optim.saver import Saved, Saver
from averager_client._optim.state import other_runs
from averager_client._optim.state.buffers import InitialBuffers, ModuleSlots
from averager_client._optim.state.lazy import lazy_among, require_fit, shaped_like
from averager_client._optim.state.parameters import Parameters, split_parameters
from averager_client._optim.stepper import Stepper
from averager_client._optim.work import Work
from averager_client._rounds.averager import Averager
from averager_client._rounds.keys import KeyState
from averager_client._rounds.results import RoundResult

logger = logging.getLogger("averager")

W = TypeVar("W", bound=Work)


class SwarmWrapper(OptimizerFacade, Generic[W], abc.ABC):
    def __init__(
        self,
        model: torch.nn.Module,
        inner: Optimizers,
        averager: Averager,
        *,
        batch_size: int,
        scheduler: Schedulers,
        checkpoint_dir: Folder,
        when_alone: str,
        terms: str,
        target_batch_size: int = 0,
    ) -> None:
        require_instance(model, torch.nn.Module, "model")
        require_instance(averager, Averager, "averager")
        wrapped = wrap(inner, scheduler)
        for state in wrapped.states:
            if isinstance(state.optimizer, SwarmWrapper):
                raise ConfigError(f"{type(state.optimizer).__name__} cannot be the inner optimizer.")
        _, frozen = split_parameters(model, wrapped)
        self._batch_size = parse_count(batch_size, "batch_size", LARGEST_BATCH)
        waits_when_alone = parse_choice(when_alone, "when_alone", "raise", "wait") == "wait"
        root = None if checkpoint_dir is None else parse_path(checkpoint_dir, "checkpoint_dir")
        super().__init__(wrapped)
        self._model = model
        self._kind = type(self).__name__
        self._terms = terms
        self._initial_buffers = InitialBuffers(model, frozen)
        other_runs.register(averager._trainer.link, wrapped)
        for optimizer in wrapped.with_modes:  # a script may call either's, and only these keep the replica intact
            optimizer.train, optimizer.eval = self.train, self.eval
        self._target = target_batch_size
        self._constants = pb.Training(target_batch_size=target_batch_size, waits_when_alone=waits_when_alone)
        self._trainer = averager._trainer
        self._key = KeyState(self._trainer.compression)
        self._started: tuple[W, Stepper] | None = None
        self._is_replaced = self._is_evaluating = self._has_checked_state = False
        if self._trainer.stop_optimizer is not None:
            self._trainer.stop_optimizer()
        self._trainer.stop_optimizer, self._trainer.before_leaving = self._mark_replaced, self._before_leaving
        self._saver = Saver(self._trainable, self._copy_for_saver, self._restore)
        if root is not None:
            self._saver.open(root, self._trainer.link.trainer.run)

    @property
    def swarm_step(self) -> int:
        """Steps that the run has taken, as far as this trainer has come."""
        return self._started[0].replica.history.step if self._started else 0

    @property
    def samples_seen(self) -> int:
        """Samples of all trainers in those steps."""
        return self._started[0].replica.history.samples if self._started else 0

    @property
    def last_result(self) -> RoundResult | None:
        """The last round that this trainer took part in."""
        return self._started[1].last_result if self._started else None

    def step(self, closure: Callable[[], Any] | None = None, *, batch_size: int | torch.Tensor | None = None) -> Any:
        """Takes in one batch's gradients, and takes a swarm step if one is due.

        A batch with NaN or inf is dropped with a warning. After `RoundTimeout` the batch is kept for the next call.
        """
        samples = self._batch_size if batch_size is None else parse_samples(batch_size)
        if self._is_evaluating:
            raise ConfigError(
                "The optimizer is in eval mode, so this gradient is of other weights. Call train() first."
            )
        loss, is_stale = None, self._wake() and closure is None
        if closure is not None:
            self._start()
            with torch.enable_grad():
                loss = closure()
        work, stepper = self._start()
        with work.changing():
            work.replica.weights.adopt_edits()
            is_usable = samples > 0 and not is_stale and _is_finite(gradients := work.gradients())
            if not is_usable:
                work.replica.buffers.roll_back_poisoned()  # by its forward pass
            work.add_batch(gradients if is_usable else None, samples)
        try:
            self._advance(work, stepper)
        finally:  # it may have caught up before it failed
            self._saver.save_if_due(work.replica)
        self._warn_if_not_saveable(work)
        return loss

    @torch.inference_mode(False)  # it is often called while evaluating, and inference tensors cannot be updated
    def sync(self) -> None:
        """Catches up with the run now, without contributing."""
        with self._in_train_mode():
            self._wake()
            if self._started or not lazy_among(trainable := self._trainable()) or self._start_from_run(trainable):
                work, stepper = self._start()
                try:
                    stepper.sync()
                finally:
                    self._saver.save_if_due(work.replica)

    @torch.inference_mode(False)
    def train(self) -> None:
        """Undoes `eval`."""
        if self._started is None:
            self._wrapped.switch_mode("train")
        elif self._is_evaluating:
            with self._started[0].changing():
                self._started[0].replica.weights.attach()
        self._is_evaluating = False

    @torch.inference_mode(False)
    def eval(self) -> None:
        """If the inner optimizer has modes, as a schedule-free one does, gives the model the weights to evaluate."""
        self._is_evaluating = bool(self._wrapped.with_modes)
        if self._started is None:
            self._wrapped.switch_mode("eval")
        elif self._is_evaluating:
            with self._started[0].changing():
                self._started[0].replica.inner.show_eval_weights()

    @torch.inference_mode(False)
    def state_dict(self) -> dict[str, Any]:
        """A copy of all that is needed to resume exactly, the trainable weights and the buffers included."""
        self._saver.resume_again_if_changed()
        work = self._started[0] if self._started else self._new_work()
        work.fixed_parameters.check_names(self._model)
        rank = self._trainer.compression.rank
        return checkpoint.save(self._kind, work, self._key, rank, is_evaluating=self._is_evaluating)

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the state, the model's trainable weights and its buffers, or raises and keeps them."""
        self._saver.note_loaded(self._load(state_dict))
        self._advertise()

    def __repr__(self) -> str:
        return f"{self._kind}(swarm_step={self.swarm_step}, inner={', '.join(map(repr, self._optimizers))})"

    @abc.abstractmethod
    def _new_work(self) -> W: ...

    @abc.abstractmethod
    def _settings(self, replica: Replica) -> Tree:
        """The hyper-parameters that travel with a step."""

    @abc.abstractmethod
    def _advance(self, work: W, stepper: Stepper) -> None:
        """Runs after each batch, and takes a swarm step or catches up if that is due."""

    def _load(self, state_dict: Mapping[str, Any]) -> pb.History:
        self._require_usable()
        saved = checkpoint.Checkpoint(state_dict, self._kind, self._trainer.compression.rank)
        with self._in_train_mode():
            with shaped_like(self._trainable(), saved.shapes):
                saved.check(work := self._new_work())
            self._stop()
            self._started = None
            saved.load_into(work, self._key)
            # Frameworks save and load a fresh optimizer before they move the model or load its weights.
            if work.replica.history.id:
                self._launch(work)
        if saved.is_evaluating:  # the script may go on to load the weights that it saved in that mode
            self.eval()
        return work.replica.history

    def _wake(self) -> bool:
        """For the first use after resuming. Returns whether the script had changed the weights meanwhile."""
        has_changed = self._saver.resume_again_if_changed()
        if self._saver.is_dormant:
            self._saver.is_dormant = False
            self._advertise()
        return has_changed

    def _advertise(self) -> None:
        """From then on others may ask for the weights."""
        if self._started and not self._saver.is_dormant:
            self._started[1].publish(confirm=False)

    def _start(self) -> tuple[W, Stepper]:
        """Done at first use, so that the model can still be moved, cast or loaded after the optimizer is made."""
        self._require_usable()
        if self._started is None:
            work = self._new_work()
            self._initial_buffers.hand_to(work.replica.buffers)
            with work.changing():
                work.replica.inner.enter_train_mode()
            work.replica.start_history()
            started = self._launch(work)
            self._advertise()
            return started
        self._started[0].fixed_parameters.check()
        return self._started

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
            work = self._new_work()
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
        terms = f"{self._terms} around {work.replica.inner.describe()}"
        self._initial_buffers.release()
        stepper = Stepper(self._trainer, work, self._key, terms, self._constants, self._settings, self._saver.rescue)
        self._started = work, stepper
        return self._started

    def _copy_for_saver(self) -> Saved | None:
        if self._started is None or not self.swarm_step or self._started[0].replica.is_disowned:
            return None
        rest = self.state_dict()
        rest["is_evaluating"] = False
        return Saved(self._started[1].annotated(rest.pop("shared")), rest)

    def _restore(self, saved: Saved, steps: Iterable[Tree]) -> None:
        bare = checkpoint.from_snapshot(saved.snapshot, self._kind, self._trainer.compression.rank)
        self._load(bare | saved.rest)
        self._start()[1].catch_up.replay(steps)

    def _before_leaving(self) -> None:
        self._saver.close()
        if self._started:
            self._started[1].hand_over()

    @contextmanager
    def _in_train_mode(self) -> Iterator[None]:
        with ExitStack() as afterwards:
            if self._is_evaluating:
                self.train()
                afterwards.callback(self.eval)
            yield

    def _warn_if_not_saveable(self, work: W) -> None:
        """Training itself needs no snapshot, so the first newcomer or checkpoint might otherwise come as a surprise."""
        if self.swarm_step and not self._has_checked_state:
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
        self._stop()
        self._is_replaced = True

    def _stop(self) -> None:
        if self._started:
            self._started[1].stop()


def _is_finite(gradients: dict[str, torch.Tensor]) -> bool:
    try:
        values = {name: g.coalesce().values() if g.is_sparse else g for name, g in gradients.items()}
        require_finite(values, "the gradient of")
    except NonFiniteError as error:
        logger.warning("A batch is dropped: %s.", str(error).partition(", and")[0])
        return False
    return True
