"""Lightning's `Trainer`, counting swarm steps. It needs `lightning`, which Averager does not install."""

import os
import secrets

from lightning.pytorch import Callback, LightningModule, Trainer

from averager_client import ConfigError, DiLoCo, SwarmOptimizer
from averager_client._optim.team import warn_of_missing_group

__all__ = ["SwarmSteps"]

_SEED = "PL_GLOBAL_SEED"


class SwarmSteps(Callback):
    """Makes `global_step` the swarm step, for `max_steps`, `log_every_n_steps` and `every_n_train_steps` to follow.

    `configure_optimizers` must return one `SwarmOptimizer` or `DiLoCo`, which steps its own scheduler.
    """

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Under DDP Lightning replaces the loader's sampler with one that would be seeded alike on every machine."""
        self._optimizer, self._former_seed = _optimizer_of(trainer, module), os.environ.get(_SEED)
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
        self._last_step = optimizer.swarm_step
        self._log_every_n_steps = trainer.log_every_n_steps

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


def _optimizer_of(trainer: Trainer, module: LightningModule) -> SwarmOptimizer | DiLoCo:
    optimizer, *others = trainer.optimizers
    if others or not isinstance(optimizer, SwarmOptimizer | DiLoCo) or not module.automatic_optimization:
        raise ConfigError("SwarmSteps needs automatic optimization with one SwarmOptimizer or DiLoCo.")
    return optimizer
