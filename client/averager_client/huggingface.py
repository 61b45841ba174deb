"""Hugging Face's `Trainer`, counting swarm steps. It needs `transformers`, which Averager does not install."""

import copy
import math
import secrets
import statistics
import sys
from typing import Any

import torch
from torch.optim.lr_scheduler import ConstantLR
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from averager_client import ConfigError, DiLoCo, SwarmOptimizer

__all__ = ["SwarmTrainer"]


class SwarmTrainer(Trainer):
    """A `Trainer` whose `max_steps`, `logging_steps`, `eval_steps` and `save_steps` are swarm steps.

    Args:
        model: As for `Trainer`.
        args: They must set `max_steps`. Without a `data_seed`, each trainer and each start gets its own.
        optimizer: Takes the place of `optimizers`. It steps its own scheduler.
        **options: The rest of `Trainer`'s arguments.
    """

    def __init__(
        self, model: torch.nn.Module, args: TrainingArguments, *, optimizer: SwarmOptimizer | DiLoCo, **options: Any
    ) -> None:
        if not isinstance(optimizer, SwarmOptimizer | DiLoCo):
            raise ConfigError(f"optimizer must be a SwarmOptimizer or a DiLoCo, found {type(optimizer).__name__}.")
        if args.max_steps <= 0:
            raise ConfigError("Set max_steps in the TrainingArguments: trainers share their steps, not their epochs.")
        if args.data_seed is None:  # else all trainers would draw the same batches
            args = copy.copy(args)
            args.data_seed = secrets.randbits(31)
        # Trainer steps a scheduler after every batch. This one changes nothing, and reports the learning rate.
        bystander = ConstantLR(optimizer, factor=1.0, total_iters=0)
        super().__init__(model, args, optimizers=(optimizer, bystander), **options)
        self.add_callback(_SwarmSteps(optimizer))
        self._batch_losses: list[float] = []
        self._batches_logged = 0

    def train(self, *args: Any, **options: Any) -> Any:
        self._batch_losses, self._batches_logged = [], 0
        return super().train(*args, **options)._replace(training_loss=_mean(self._batch_losses))

    def set_initial_training_values(self, *args: Any, **options: Any) -> tuple[Any, ...]:
        """Lifts the limit on epochs, which Trainer works out as if each batch were a step."""
        _, *others = super().set_initial_training_values(*args, **options)
        return sys.maxsize, *others

    def training_step(self, *args: Any, **options: Any) -> Any:
        loss = super().training_step(*args, **options)
        self._batch_losses.append(loss.item() * self.current_gradient_accumulation_steps)
        return loss

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        """Trainer divides its sum of losses by steps, where it takes batches to make a mean."""
        if "loss" in logs:
            logs["loss"] = _mean(self._batch_losses[self._batches_logged :])
            self._batches_logged = len(self._batch_losses)
        if "train_loss" in logs:
            logs["train_loss"] = _mean(self._batch_losses)
        super().log(logs, *args, **options)


class _SwarmSteps(TrainerCallback):
    def __init__(self, optimizer: SwarmOptimizer | DiLoCo) -> None:
        self._optimizer = optimizer
        self._has_advanced = False

    def on_optimizer_step(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._has_advanced = self._optimizer.swarm_step != state.global_step
        state.global_step = self._optimizer.swarm_step - 1  # Trainer is about to add one

    def on_step_end(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if not self._has_advanced:  # what was due at this step has been done
            control.should_log = control.should_evaluate = control.should_save = False


def _mean(losses: list[float]) -> float:
    """Without the batches that the optimizer dropped."""
    return statistics.fmean([loss for loss in losses if math.isfinite(loss)] or [math.nan])
