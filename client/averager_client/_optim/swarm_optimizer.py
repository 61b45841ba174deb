"""Synchronous training: every step applies the run's mean gradient."""

import torch

from averager.compression.compressors.base import Named
from averager.config.values import parse_count, parse_number
from averager.replica.replica import Replica, Tree
from averager.replica.updates import GradientReplica
from averager_client._optim.arguments import LARGEST_BATCH, Folder, Optimizers, Schedulers
from averager_client._optim.base import SwarmWrapper
from averager_client._optim.stepper import Stepper
from averager_client._optim.work import Work
from averager_client._rounds.averager import Averager


class GatheredGradients(Work):
    """`pending` holds the mean of this trainer's gradients since the last step, by samples."""

    replica_type = GradientReplica
    last_batch = 0  # its samples

    def add_batch(self, gradients: Named | None, samples: int) -> None:
        self.last_batch = samples
        if gradients is None:
            return
        part = samples / (self.samples + samples)
        for name, mean in self.pending.items():
            gradient = gradients.get(name)
            if gradient is not None and gradient.layout != torch.strided:
                gradient = gradient.float().to_dense()
            if not self.samples:
                mean.zero_() if gradient is None else mean.copy_(gradient)
            elif gradient is not None:
                mean.lerp_(gradient.float(), part)
            elif name in self.used:
                mean.mul_(1 - part)
        self.samples += samples
        self.used |= gradients.keys()


class SwarmOptimizer(SwarmWrapper[GatheredGradients]):
    """Trains as one machine would on the batches of all the run's trainers.

    Args:
        model: The module whose parameters `inner` optimizes.
        inner: Any optimizer whose step follows from one gradient, or a list of them.
        averager: The run to train with. It serves one optimizer.
        batch_size: Samples behind each batch's gradient, which is taken to be their mean.
        target_batch_size: Samples that the whole run gathers for a step. Without it every `step()` is one.
        scheduler: Built on `inner`, or a list of them. It is stepped after each swarm step.
        max_grad_norm: Clips the run's mean gradient.
        checkpoint_dir: It resumes from this folder, and saves there in the background and when the Averager closes.
        when_alone: "raise" for `RunEnded` once the others have left, or "wait" until more arrive.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        inner: Optimizers,
        averager: Averager,
        *,
        batch_size: int,
        target_batch_size: int | None = None,
        scheduler: Schedulers = None,
        max_grad_norm: float | None = None,
        checkpoint_dir: Folder = None,
        when_alone: str = "raise",
    ) -> None:
        target = 0 if target_batch_size is None else parse_count(target_batch_size, "target_batch_size", LARGEST_BATCH)
        self._max_grad_norm = None if max_grad_norm is None else parse_number(max_grad_norm, "max_grad_norm", 1e-30)
        self._usual_samples = 0  # this trainer's part of its last step
        terms = f"SwarmOptimizer with target_batch_size={target or None}"
        super().__init__(
            model,
            inner,
            averager,
            batch_size=batch_size,
            scheduler=scheduler,
            checkpoint_dir=checkpoint_dir,
            when_alone=when_alone,
            terms=terms,
            target_batch_size=target,
        )

    def _new_work(self) -> GatheredGradients:
        return GatheredGradients(self._model, self._wrapped, self._trainer)

    def _settings(self, replica: Replica) -> Tree:
        return {"groups": replica.inner.hyperparameters(), "max_grad_norm": self._max_grad_norm}

    def _advance(self, work: GatheredGradients, stepper: Stepper) -> None:
        if not self._target:
            stepper.take_step(after_catching_up=True)
            return
        # The leader's answer costs a round trip, which is worth it only when the step may be near.
        status = stepper.publish(confirm=work.samples + work.last_batch >= self._usual_samples)
        if status.donors:
            stepper.catch_up.to_head(returning=True)
        elif status.due or work.samples >= self._target:
            self._usual_samples = work.samples
            stepper.take_step(after_catching_up=False)
