"""Lightning's `Trainer`, counting swarm steps. It needs `lightning`, which Averager does not install."""

import functools
import os
import secrets
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from averager_client import ConfigError, DiLoCo, SwarmOptimizer, SwarmSampler
from averager_client._data.sampler import EpochSampler
from averager_client._optim.team import warn_of_missing_group
from averager_client._rounds.context import TrainerContext

__all__ = ["SwarmSteps"]

_SEED = "PL_GLOBAL_SEED"


class SwarmSteps(Callback):
    """Makes `global_step` the swarm step, for `max_steps`, `log_every_n_steps` and `every_n_train_steps` to follow.

    `configure_optimizers` must return one `SwarmOptimizer` or `DiLoCo`, which steps its own scheduler. The callback
    logs the loss to it, and has a loader with `shuffle=True` share out its data with the run's other trainers.
    """

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._context: TrainerContext | None = None  # until there is an optimizer
        self._must_restart_loader = False
        prepare = functools.partial(type(trainer._data_connector)._prepare_dataloader, trainer._data_connector)
        trainer._data_connector._prepare_dataloader = functools.partial(self._prepare_loader, trainer, prepare)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        vars(trainer._data_connector).pop("_prepare_dataloader", None)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Under DDP Lightning replaces the loader's sampler with one that would be seeded alike on every machine."""
        self._optimizer, self._former_seed = _optimizer_of(trainer, module), os.environ.get(_SEED)
        self._context = self._optimizer._trainer
        if trainer.world_size > (team := self._optimizer._team).size:
            warn_of_missing_group()
        if team.size > 1:
            os.environ[_SEED] = str(team.agree("fit()", lambda: secrets.randbits(31))[0])

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        optimizer = self._optimizer
        if trainer.lr_scheduler_configs:
            raise ConfigError("Lightning would step the scheduler by batches. Pass it to the optimizer as scheduler=.")
        self._gradient_clip_val = trainer.gradient_clip_val
        if isinstance(optimizer, SwarmOptimizer) and trainer.gradient_clip_val:  # Lightning would clip each local batch
            if trainer.gradient_clip_algorithm == "value":
                raise ConfigError('A mean gradient can only be clipped by norm. Set gradient_clip_algorithm="norm".')
            optimizer._max_grad_norm = optimizer._max_grad_norm or trainer.gradient_clip_val
            trainer.gradient_clip_val = None
        if self._must_restart_loader:
            iter(trainer.fit_loop._data_fetcher)
        self._last_step = optimizer.swarm_step
        self._log_every_n_steps = trainer.log_every_n_steps

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: torch.Tensor) -> None:
        """By now Lightning has divided it for accumulation, and scaled it for fp16."""
        scaler, loss = getattr(trainer.precision_plugin, "scaler", None), loss.detach().float()
        unscaled = loss / scaler.scale(torch.ones_like(loss)) if scaler else loss
        self._optimizer.log(loss=unscaled * trainer.accumulate_grad_batches)

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        """Lightning runs its checkpoint callbacks and its loggers after this one."""
        step, loop = self._optimizer.swarm_step, trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step  # `global_step` is read-only
        loop._batches_that_stepped = max(step - 1, 0)  # the loggers' own count, which starts at 0
        trainer.log_every_n_steps = self._log_every_n_steps if step != self._last_step else 0  # 0 is never
        self._last_step = step

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.log_every_n_steps, trainer.gradient_clip_val = self._log_every_n_steps, self._gradient_clip_val
        os.environ.pop(_SEED, None)
        os.environ.update({_SEED: self._former_seed} if self._former_seed else {})

    def _prepare_loader(self, trainer: Trainer, prepare: Any, loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        """In place of Lightning's own method, which under DDP would deal each rank's samples out again."""
        if isinstance(getattr(loader, "sampler", None), SwarmSampler):
            return loader
        if mode != RunningStage.TRAINING or not _is_plainly_shuffled(loader):
            return prepare(loader, shuffle, mode)
        length, batch_size = len(loader.dataset), loader.batch_size
        sampler = EpochSampler(length, batch_size, trainer.world_size, lambda: self._context)
        self._must_restart_loader = self._context is None  # as when `estimated_stepping_batches` has started it
        return _update_dataloader(loader, sampler, mode)


def _is_plainly_shuffled(loader: Any) -> bool:
    """As `shuffle=True` makes it. A script that gives a generator has chosen its order."""
    if not (type(loader) is DataLoader and type(loader.batch_sampler) is BatchSampler and loader.batch_size):
        return False
    sampler = loader.sampler
    return type(sampler) is RandomSampler and not (sampler.generator or sampler.replacement or sampler._num_samples)


def _optimizer_of(trainer: Trainer, module: LightningModule) -> SwarmOptimizer | DiLoCo:
    optimizer, *others = trainer.optimizers
    if others or not isinstance(optimizer, SwarmOptimizer | DiLoCo) or not module.automatic_optimization:
        raise ConfigError("SwarmSteps needs automatic optimization with one SwarmOptimizer or DiLoCo.")
    return optimizer
