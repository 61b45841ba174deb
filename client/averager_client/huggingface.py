"""Hugging Face's `Trainer`, counting swarm steps. It needs `transformers`, which Averager does not install."""

import copy
import functools
import math
import secrets
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard
from torch.optim.lr_scheduler import ConstantLR
from torch.utils.data import RandomSampler
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler
from transformers.trainer_utils import has_length

from averager_client import ConfigError, DiLoCo, SwarmOptimizer
from averager_client._data.sampler import EpochSampler
from averager_client._optim.team import warn_of_missing_group

__all__ = ["SwarmTrainer"]

_DATA_POSITION = "SwarmTrainer"  # its key among the callbacks' states, which checkpoints keep


class SwarmTrainer(Trainer):
    """A `Trainer` whose `max_steps`, `logging_steps`, `eval_steps` and `save_steps` are swarm steps.

    Args:
        model: As for `Trainer`.
        args: They must set `max_steps`. Without a `data_seed`, the run's trainers share out the data.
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
        if args.fsdp or args.deepspeed:
            raise ConfigError("Trainer's fsdp and deepspeed replace the optimizer's parameters. Use DDP, its default.")
        if args.world_size > optimizer._team.size:
            warn_of_missing_group()
        args, self._rank, self._swarm_optimizer = copy.copy(args), optimizer._team.rank, optimizer
        self._shares_data = False  # with the run, through its sampler
        self._has_fresh_seeds = args.data_seed is None
        if self._has_fresh_seeds:  # else all trainers would draw the same batches, augmentations and dropout
            seeds = optimizer._team.agree("SwarmTrainer()", lambda: secrets.randbits(31))
            args.seed, args.data_seed = seeds[self._rank], seeds[0]  # the ranks share out one order of the data
        if isinstance(optimizer, SwarmOptimizer) and args.max_grad_norm > 0:  # Trainer would clip each local batch
            optimizer._max_grad_norm = optimizer._max_grad_norm or args.max_grad_norm
            args.max_grad_norm = 0
        # Trainer steps a scheduler after every batch. This one changes nothing, and reports the learning rate.
        bystander = ConstantLR(optimizer, factor=1.0, total_iters=0)
        super().__init__(model, args, optimizers=(optimizer, bystander), **options)
        self.accelerator.prepare_optimizer = functools.partial(_prepare_on_host, self.accelerator.prepare_optimizer)
        self.add_callback(_SwarmSteps(optimizer))
        self._batch_losses: list[float] = []
        self._batches_logged = 0

    def train(self, *args: Any, **options: Any) -> Any:
        self._batch_losses, self._batches_logged = [], 0
        return super().train(*args, **options)._replace(training_loss=_mean(self._batch_losses))

    def set_initial_training_values(self, *args: Any, **options: Any) -> tuple[Any, ...]:
        """Lifts the limits on epochs and on a stream's length, which Trainer works out as if each batch were a step."""
        _, updates, *counts, batches, max_steps = super().set_initial_training_values(*args, **options)
        if not has_length(options["dataloader"] if "dataloader" in options else args[-1]):
            updates, batches = sys.maxsize, sys.maxsize * self.args.gradient_accumulation_steps
        return sys.maxsize, updates, *counts, batches, max_steps

    def get_batch_samples(self, *args: Any, **options: Any) -> Any:
        """Counts the epoch's batches, and ends the epoch when they run out."""
        batches, items = super().get_batch_samples(*args, **options)
        self.state.stateful_callbacks[_DATA_POSITION]["batches"] += len(batches)
        self.control.should_epoch_stop |= not batches
        return batches, items

    def training_step(self, *args: Any, **options: Any) -> Any:
        loss = super().training_step(*args, **options)
        self._batch_losses.append(loss.item() * self.current_gradient_accumulation_steps)
        self._swarm_optimizer.log(loss=self._batch_losses[-1])
        return loss

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        """Trainer divides its sum of losses by steps, where it takes batches to make a mean."""
        if "loss" in logs:
            logs["loss"] = _mean(self._batch_losses[self._batches_logged :])
            self._batches_logged = len(self._batch_losses)
        if "train_loss" in logs:
            logs["train_loss"] = _mean(self._batch_losses)
        super().log(logs, *args, **options)

    def get_train_dataloader(self) -> Any:
        """Each rank draws samples of its own, so Accelerate must not deal the batches out again."""
        loader = super().get_train_dataloader()
        if self._shares_data and isinstance(loader.batch_sampler, BatchSamplerShard):
            loader.batch_sampler.num_processes, loader.batch_sampler.process_index = 1, 0
        return loader

    def _get_train_sampler(self, *args: Any, **options: Any) -> Any:
        """Trainer gives `data_seed` to its plain random sampler alone."""
        sampler, seed = super()._get_train_sampler(*args, **options), self.args.data_seed
        is_dealt_by_rank_0 = self.accelerator.split_batches or self.accelerator.dispatch_batches
        self._shares_data = type(sampler) is RandomSampler and self._has_fresh_seeds and not is_dealt_by_rank_0
        if self._shares_data:
            trainer = self._swarm_optimizer._trainer
            return EpochSampler(len(sampler), self._train_batch_size, self.args.world_size, lambda: trainer)
        if isinstance(sampler, BatchRebalanceSampler):
            sampler.seed = seed
        elif isinstance(sampler, LengthGroupedSampler):
            sampler.generator = torch.Generator().manual_seed(seed)
            sampler.set_epoch = lambda epoch: sampler.generator.manual_seed(seed + epoch)
        return sampler

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        """Returns the epoch to start in and its batches to skip, which Trainer would work out from the step."""
        epoch, batches = super()._init_training_state(*args, **options)
        position = self.state.stateful_callbacks.setdefault(_DATA_POSITION, {"epoch": epoch, "batches": batches})
        if self.args.ignore_data_skip or self._shares_data:
            position["batches"] = 0
        return position["epoch"], position["batches"]

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Under DDP Trainer would load all of it onto each rank's device. Its own scheduler has nothing to restore."""
        if checkpoint is not None and (path := Path(checkpoint, OPTIMIZER_NAME)).is_file():
            self.optimizer.load_state_dict({} if self._rank else torch.load(path, "cpu", weights_only=True))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._has_fresh_seeds:  # several trainers may resume from one checkpoint
            super()._load_rng_state(checkpoint)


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

    def on_epoch_end(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if not control.should_training_stop:  # which ends the epoch early
            position = state.stateful_callbacks[_DATA_POSITION]
            position.update(epoch=position["epoch"] + 1, batches=0)


def _prepare_on_host(prepare: Any, optimizer: torch.optim.Optimizer, **_: object) -> Any:
    """Saving and loading has the state follow the model. Between the two, Accelerate would put it on the device."""
    optimizer.load_state_dict(optimizer.state_dict())
    return prepare(optimizer, device_placement=False)


def _mean(losses: list[float]) -> float:
    """Without the batches that the optimizer dropped."""
    return statistics.fmean([loss for loss in losses if math.isfinite(loss)] or [math.nan])
