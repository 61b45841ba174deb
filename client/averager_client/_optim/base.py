"""The public methods that `SwarmOptimizer` and `DiLoCo` have in common."""

import abc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Generic

import torch

from averager.config.values import parse_choice, parse_count, parse_path, parse_switch
from averager.errors import AveragerError, ConfigError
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
from averager_client._optim.facade import OptimizerFacade
from averager_client._optim.lifecycle import Lifecycle, Method, W
from averager_client._optim.out_of_memory import advising_to_offload
from averager_client._optim.stepper import Stepper
from averager_client._optim.team import Progress, team_for
from averager_client._rounds.averager import Averager
from averager_client._rounds.results import RoundResult


class SwarmWrapper(OptimizerFacade, Generic[W], abc.ABC):
    """Among several ranks each public method runs on all of them, and hands its work to rank 0 through `_delegate`."""

    def __init__(
        self,
        model: torch.nn.Module,
        inner: Optimizers,
        averager: Averager,
        *,
        batch_size: int,
        scheduler: Schedulers,
        offload: bool,
        checkpoint_dir: Folder,
        when_alone: str,
        work_type: type[W],
        advance: Callable[[W, Stepper], None],
        terms: str,
        target_batch_size: int,
        overlap: bool,
    ) -> None:
        require_instance(model, torch.nn.Module, "model")
        wrapped = wrap(inner, scheduler)
        for state in wrapped.states:
            if isinstance(state.optimizer, SwarmWrapper):
                raise ConfigError(f"{type(state.optimizer).__name__} cannot be the inner optimizer.")
        self._batch_size = parse_count(batch_size, "batch_size", LARGEST_BATCH)
        waits_when_alone = parse_choice(when_alone, "when_alone", "raise", "wait") == "wait"
        self._folder = folder = None if checkpoint_dir is None else parse_path(checkpoint_dir, "checkpoint_dir")
        self._model, self._trainer, self._kind = model, averager._trainer, type(self).__name__
        self._work_type, self._overlaps = work_type, overlap
        self._team = team = team_for(model, wrapped, self._trainer.ranks, offload=parse_switch(offload, "offload"))
        super().__init__(wrapped, shows_state=self._work_type.steps_locally or not team.placement.is_offloaded)
        constants = pb.Training(target_batch_size=target_batch_size, waits_when_alone=waits_when_alone)
        method = Method(self._kind, terms, constants, self._new_work, self._settings, advance, overlap)
        self._life = life = Lifecycle(model, wrapped, self._trainer, team, method)
        self._trainer.before_leaving = self._before_leaving
        for optimizer in wrapped.with_modes:  # a script may call either's, and only these keep the replica intact
            optimizer.train, optimizer.eval = self.train, self.eval
        if folder is not None:
            self._delegate("making an optimizer", lambda: life.open_folder(folder))

    @property
    def swarm_step(self) -> int:
        """Steps that the run has taken, as far as this trainer has come."""
        return self._progress.step

    @property
    def samples_seen(self) -> int:
        """Samples of all trainers in those steps."""
        return self._progress.samples

    @property
    def last_result(self) -> RoundResult | None:
        """The last round that this trainer took part in."""
        return self._progress.last_result

    @property
    def metrics(self) -> dict[str, float]:
        """The means of what the run's trainers have logged for the last swarm step, by samples."""
        return dict(self._progress.metrics)

    def log(self, /, **values: float | torch.Tensor) -> None:
        """Notes values for the batch that the next `step()` takes in, without waiting for their device.

        A name that is logged several times for one batch gets the mean. NaN and infinities are left out.
        """
        self._team.logbook.add(values)

    def step(self, closure: Callable[[], Any] | None = None, *, batch_size: int | torch.Tensor | None = None) -> Any:
        """Takes in one batch's gradients, and takes a swarm step if one is due.

        A batch with NaN or inf is dropped with a warning. After `RoundTimeout` the batch is kept for the next call.
        """
        losses = []
        try:
            samples = self._team.agree("step()", lambda: self._count_samples(batch_size))
            if closure is not None:
                self._delegate("step()", self._life.prepare_for_closure)
                with torch.enable_grad():
                    self._team.agree("step()", lambda: losses.append(closure()))
            self._delegate("step()", lambda: self._life.take_batch(samples))
        finally:
            self._team.logbook.clear()
        return losses[0] if losses else None

    @torch.inference_mode(False)  # it is often called while evaluating, and inference tensors cannot be updated
    def sync(self) -> None:
        """Waits for a step in flight that others have joined, and catches up with the run. It contributes no more."""
        self._delegate("sync()", self._life.sync)

    @torch.inference_mode(False)
    def train(self) -> None:
        """Undoes `eval`."""
        if self._wrapped.with_modes:
            self._delegate("train()", self._life.views.train)

    @torch.inference_mode(False)
    def eval(self) -> None:
        """If the inner optimizer has modes, as a schedule-free one does, gives the model the weights to evaluate."""
        if self._wrapped.with_modes:
            self._delegate("eval()", self._life.views.eval)

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Inside, the model holds the run's weights and buffers as of `swarm_step`: evaluate or export it there.

        It waits for nobody, and also works after the Averager has closed. A model's `state_dict()` shares its memory,
        so save or clone that inside the block.
        """
        self._count_shared_block(+1)
        try:
            yield
        finally:
            self._count_shared_block(-1)

    @torch.inference_mode(False)
    def state_dict(self) -> dict[str, Any]:
        """A copy of all that is needed to resume exactly, the trainable weights and the buffers included.

        With a `process_group` only rank 0 gets it. Under FSDP2 every rank must call.
        """
        states = [checkpoint.of_other_rank(self._kind, self._team.rank)]
        if self._team.is_sharded:
            self._delegate("state_dict()", lambda: states.append(self._life.copy_state()))
        elif self._team.rank == 0:
            states.append(self._life.copy_state())
        return states[-1]

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the state, the model's trainable weights and its buffers, or raises and keeps them."""
        self._delegate("load_state_dict()", lambda: self._life.load(state_dict))

    def __repr__(self) -> str:
        return f"{self._kind}(swarm_step={self.swarm_step}, inner={', '.join(map(repr, self._optimizers))})"

    @abc.abstractmethod
    def _settings(self, replica: Replica) -> Tree:
        """The hyper-parameters that travel with a step."""

    def _new_work(self) -> W:
        return self._work_type(self._model, self._wrapped, self._trainer, self._team)

    @property
    def _progress(self) -> Progress:
        return self._team.heard or self._life.report()[0]

    def _delegate(self, topic: str, call: Callable[[], None]) -> None:
        advice = nullcontext() if self._team.placement.is_offloaded else advising_to_offload()
        with advice:
            self._team.delegate(topic, call, self._life.report)

    @torch.inference_mode(False)
    def _count_shared_block(self, change: int) -> None:
        self._delegate("shared_weights()", lambda: self._life.count_shared_block(change))

    def _count_samples(self, batch_size: object) -> int:
        samples = self._batch_size if batch_size is None else parse_samples(batch_size)
        if self._progress.is_evaluating:
            raise ConfigError(
                "The optimizer is in eval mode, so this gradient is of other weights. Call train() first."
            )
        if self._progress.shows_shared:
            raise ConfigError("Inside shared_weights() a gradient is of other weights. Call step() after the block.")
        return samples

    @torch.inference_mode(False)
    def _before_leaving(self, is_hurried: bool) -> None:
        life, team = self._life, self._team

        def wind_up() -> None:
            try:
                life.land(wait=not is_hurried)
            finally:
                life.close_folder()

        saves_shards = self._folder and team.is_sharded and self._work_type.steps_locally
        if self._trainer.ranks and (self._overlaps or saves_shards) and torch.distributed.is_initialized():
            with suppress(AveragerError):  # without the other ranks it still saves what the run shares
                team.agree("close()", lambda: None, is_leaving=True)
                self._delegate("close()", wind_up)
        if team.is_sharded:
            life.call_off()
        wind_up()  # whatever the ranks could not do together
        life.hand_over()
