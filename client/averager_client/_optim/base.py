"""What `SwarmOptimizer` and `DiLoCo` have in common: being a torch optimizer, batches, and checkpoints."""

import abc
import logging
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from averager.compression.compressors.base import shapes_of
from averager.compression.finite import require_finite
from averager.config.values import parse_count
from averager.errors import ConfigError, MismatchError, NonFiniteError
from averager.replica.documents import plain_copy
from averager.replica.replica import Replica, Tree
from averager.wire.manifests import require_same_model
from averager_client._optim.state.buffers import InitialBuffers
from averager_client._optim.state.parameters import split_parameters
from averager_client._optim.stepper import Stepper
from averager_client._optim.work import Work
from averager_client._rounds import checkpoint
from averager_client._rounds.averager import Averager
from averager_client._rounds.context import OPTIMIZER_KEY
from averager_client._rounds.keys import KeyState
from averager_client._rounds.results import RoundResult

logger = logging.getLogger("averager")

W = TypeVar("W", bound=Work)

FORMAT = "averager.optimizer"
VERSION = 1
LARGEST_BATCH = 2**40


def _forwarded(name: str) -> Any:
    """A property, because the inner optimizer's `load_state_dict` replaces these objects."""
    return property(lambda self: getattr(self._inner, name), lambda self, value: setattr(self._inner, name, value))


class SwarmWrapper(torch.optim.Optimizer, Generic[W], abc.ABC):
    param_groups = _forwarded("param_groups")
    state = _forwarded("state")
    defaults = _forwarded("defaults")
    _step_supports_amp_scaling = False  # else a GradScaler would leave the unscaling to this class

    def __init__(
        self,
        model: torch.nn.Module,
        inner: torch.optim.Optimizer,
        averager: Averager,
        *,
        batch_size: int,
        scheduler: LRScheduler | None,
        terms: str,
        target_batch_size: int = 0,
    ) -> None:
        _check_arguments(model, inner, averager, scheduler)
        self._batch_size = parse_count(batch_size, "batch_size", LARGEST_BATCH)
        # The base class sets up its hooks, and fills in attributes that must not reach the inner optimizer.
        self._inner: Any = SimpleNamespace()
        super().__init__([{"params": []}], {})
        self._model, self._inner, self._scheduler = model, inner, scheduler
        self._kind = type(self).__name__
        self._terms = terms
        self._initial_buffers = InitialBuffers(model)
        self._target = target_batch_size
        self._trainer = averager._trainer
        self._key = KeyState(self._trainer.compression)
        self._started: tuple[W, Stepper] | None = None
        self._is_replaced = False
        if self._trainer.stop_optimizer is not None:
            self._trainer.stop_optimizer()
        self._trainer.stop_optimizer = self._mark_replaced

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

    def step(self, closure: Callable[[], Any] | None = None, *, batch_size: int | None = None) -> Any:
        """Takes in one batch's gradients, and takes a swarm step if one is due.

        A batch with NaN or inf is dropped with a warning. After `RoundTimeout` the batch is kept for the next call.
        """
        samples = self._batch_size if batch_size is None else parse_count(batch_size, "batch_size", LARGEST_BATCH)
        loss = None
        if closure is not None:
            self._start()
            with torch.enable_grad():
                loss = closure()
        work, stepper = self._start()
        with work.changing():
            work.replica.weights.adopt_edits()
            work.add_batch(_if_finite(work.gradients(), work.replica), samples)
        self._advance(work, stepper)
        return loss

    @torch.inference_mode(False)  # it is often called while evaluating, and inference tensors cannot be updated
    def sync(self) -> None:
        """Catches up with the run now, without contributing."""
        self._start()[1].catch_up(returning=False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(self._inner, SimpleNamespace):
            raise ConfigError("A run's parameters are fixed. Add the group to the inner optimizer, and wrap it anew.")

    @torch.inference_mode(False)
    def state_dict(self) -> dict[str, Any]:
        """A copy of all that is needed to resume exactly, the trainable weights and the buffers included."""
        work = self._started[0] if self._started else self._new_work()
        with work.changed:
            return {
                "format": FORMAT,
                "version": VERSION,
                "kind": self._kind,
                "shared": work.replica.snapshot(),
                "own": work.save(),
                "compressor": checkpoint.save_states(self._trainer.compression.rank, {OPTIMIZER_KEY: self._key}),
            }

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the state, the model's trainable weights and its buffers, or raises and keeps them."""
        self._require_usable()
        state = checkpoint.require_format(state_dict, FORMAT, VERSION, self._kind)
        if state.get("kind") != self._kind:
            raise MismatchError(f"The state was saved by {state.get('kind')}, and this is a {self._kind}.")
        compressor_states = checkpoint.load_states(state.get("compressor"), self._trainer.compression.rank)
        work = self._new_work()
        shared, own = _checked_parts(state, work)
        self._stop()
        self._started = None
        with work.changing():
            work.replica.restore(shared)
            work.forget()
            work.load(own)
            self._key.restore(compressor_states.get(OPTIMIZER_KEY))
        # Frameworks save and load a fresh optimizer before they move the model or load its weights.
        if work.replica.history.id:
            self._launch(work)

    def __repr__(self) -> str:
        return f"{self._kind}(swarm_step={self.swarm_step}, inner={self._inner!r})"

    @abc.abstractmethod
    def _new_work(self) -> W: ...

    @abc.abstractmethod
    def _settings(self, replica: Replica) -> Tree:
        """The hyper-parameters that travel with a step."""

    @abc.abstractmethod
    def _advance(self, work: W, stepper: Stepper) -> None:
        """Runs after each batch, and takes a swarm step or catches up if that is due."""

    def _start(self) -> tuple[W, Stepper]:
        """Done at first use, so that the model can still be moved, cast or loaded after the optimizer is made."""
        self._require_usable()
        if self._started is None:
            work = self._new_work()
            work.replica.buffers.count_from(self._initial_buffers.values())
            work.replica.start_history()
            return self._launch(work)
        return self._started

    def _launch(self, work: W) -> tuple[W, Stepper]:
        terms = f"{self._terms} around {work.replica.inner.describe()}"
        self._started = work, Stepper(self._trainer, work, self._key, terms, self._target, self._settings)
        self._started[1].publish(confirm=False)
        return self._started

    def _require_usable(self) -> None:
        self._trainer.link.require_open()
        if self._is_replaced:
            raise ConfigError(
                "A newer optimizer has taken over this Averager. Each optimizer needs its own, and its own run."
            )

    def _mark_replaced(self) -> None:
        self._stop()
        self._is_replaced = True

    def _stop(self) -> None:
        if self._started:
            self._started[1].stop()


def _checked_parts(state: Mapping[str, Any], work: Work) -> tuple[Tree, Tree]:
    """A checkpoint's shared and own parts. Raises for anything that would stop loading halfway."""
    with checkpoint.reading():
        shared, own = plain_copy(state["shared"]), state["own"]
        work.replica.check(shared)
        if own["samples"]:
            require_same_model(shapes_of(own["tensors"]), shapes_of(work.pending))
        _ = int(own["samples"]), set(own["used"]), shapes_of(own["tensors"]), shapes_of(own["buffers"])
    return shared, own


def _if_finite(gradients: dict[str, torch.Tensor], replica: Replica) -> dict[str, torch.Tensor] | None:
    try:
        values = {name: g.coalesce().values() if g.is_sparse else g for name, g in gradients.items()}
        require_finite(values, "the gradient of")
    except NonFiniteError as error:
        logger.warning("A batch is dropped: %s.", str(error).partition(", and")[0])
        replica.buffers.roll_back()  # its forward pass has probably poisoned the running statistics too
        return None
    return gradients


def _check_arguments(model: torch.nn.Module, inner: torch.optim.Optimizer, averager: object, scheduler: object) -> None:
    kinds = {"model": torch.nn.Module, "inner": torch.optim.Optimizer, "averager": Averager}
    for (name, kind), value in zip(kinds.items(), (model, inner, averager), strict=True):
        if not isinstance(value, kind):
            raise ConfigError(f"{name} must be an instance of {kind.__name__}, found {type(value).__name__}.")
    if isinstance(inner, torch.optim.LBFGS | SwarmWrapper):
        raise ConfigError(
            f"{type(inner).__name__} cannot be the inner optimizer: a step must follow from one gradient."
        )
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ConfigError("ReduceLROnPlateau needs a metric, so step it yourself. The learning rate travels anyway.")
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not inner:
        raise ConfigError("scheduler must be an instance that is built on the inner optimizer.")
    split_parameters(model, inner)
