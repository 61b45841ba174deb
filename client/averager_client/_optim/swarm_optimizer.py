"""Synchronous training: every step applies the run's mean gradient."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from averager.config.values import parse_count, parse_number
from averager.replica.documents import plain_copy
from averager_client._optim.base import LARGEST_BATCH, SwarmTraining
from averager_client._optim.state.replica import Replica, Tree, copy_into
from averager_client._optim.stepper import Stepper
from averager_client._rounds.averager import Averager


class GradientReplica(Replica):
    """`pending` holds the mean of this trainer's gradients since the last step, by samples."""

    steps_between_sketches = 16
    max_grad_norm: float | None = None

    @property
    def shared_weights(self) -> dict[str, torch.Tensor]:
        return self.weights.values

    def accumulate(self, gradients: Mapping[str, torch.Tensor], samples: int) -> None:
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

    def own_work(self) -> Tree:
        return super().own_work() | {"tensors": plain_copy(self.pending) if self.samples else {}}

    def restore_own_work(self, work: Mapping[str, Any]) -> None:
        super().restore_own_work(work)
        copy_into(self.pending, work["tensors"])

    def _settings(self) -> Tree:
        return {"groups": self.inner.hyperparameters(), "max_grad_norm": self.max_grad_norm}

    def _update(self, settings: Tree, used: list[str]) -> None:
        gradients = {name: self.pending[name] for name in used}
        if settings["max_grad_norm"] is not None and gradients:
            _clip(list(gradients.values()), settings["max_grad_norm"])
        self.inner.set_hyperparameters(settings["groups"])
        self.inner.step(gradients)
        self.inner.schedule_to(self.history.step + 1)


class SwarmOptimizer(SwarmTraining[GradientReplica]):
    """Trains as one machine would on the batches of all the run's trainers.

    Args:
        model: The module whose parameters `inner` optimizes.
        inner: Any optimizer whose step follows from one gradient.
        averager: The run to train with. It serves one optimizer.
        batch_size: Samples behind each batch's gradient, which is taken to be their mean.
        target_batch_size: Samples that the whole run gathers for a step. Without it every `step()` is one.
        scheduler: Built on `inner`. It is stepped after each swarm step.
        max_grad_norm: Clips the run's mean gradient.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        inner: torch.optim.Optimizer,
        averager: Averager,
        *,
        batch_size: int,
        target_batch_size: int | None = None,
        scheduler: LRScheduler | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        target = 0 if target_batch_size is None else parse_count(target_batch_size, "target_batch_size", LARGEST_BATCH)
        self._max_grad_norm = None if max_grad_norm is None else parse_number(max_grad_norm, "max_grad_norm", 1e-30)
        self._usual_samples = 0  # this trainer's part of its last step
        self._last_batch = 0
        terms = f"SwarmOptimizer with target_batch_size={target or None}"
        super().__init__(
            model, inner, averager, batch_size=batch_size, scheduler=scheduler, terms=terms, target_batch_size=target
        )

    def _new_replica(self) -> GradientReplica:
        replica = GradientReplica(self._model, self._inner, self._scheduler)
        replica.max_grad_norm = self._max_grad_norm
        return replica

    def _take_batch(self, replica: GradientReplica, gradients: dict[str, torch.Tensor] | None, samples: int) -> None:
        self._last_batch = samples
        if gradients is not None:
            replica.accumulate(gradients, samples)

    def _advance(self, replica: GradientReplica, stepper: Stepper) -> None:
        if not self._target:
            stepper.take_step(after_catching_up=True)
            return
        # The leader's word costs a round trip, which is worth it only when the step may be near.
        tally = stepper.publish(confirm=replica.samples + self._last_batch >= self._usual_samples)
        if tally.donors:
            stepper.catch_up(returning=True)
        elif tally.due or replica.samples >= self._target:
            self._usual_samples = replica.samples
            stepper.take_step(after_catching_up=False)


def _clip(gradients: list[torch.Tensor], max_norm: float) -> None:
    """As `clip_grad_norm_` does."""
    norms = torch.stack([torch.linalg.vector_norm(gradient).to(gradients[0].device) for gradient in gradients])
    factor = (max_norm / (torch.linalg.vector_norm(norms) + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor.to(gradient.device))
