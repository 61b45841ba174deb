"""Synchronous training: every step applies the run's mean gradient."""

from collections.abc import Iterator

import torch

from averager.compression.compressors.base import Named, Payload
from averager.compression.crossing import Pair
from averager.config.values import parse_count, parse_number
from averager.replica.documents import plain_copy
from averager.replica.replica import Replica, Tree, copy_into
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
    _has_unseen_edits = False

    def adopt_edits(self) -> None:
        """Offloaded weights have to cross for that, so of a step's batches only the first and the last are checked."""
        self._has_unseen_edits = bool(self.samples) and self.replica.weights.placement.is_offloaded
        if not self._has_unseen_edits:
            super().adopt_edits()

    def add_batch(self, gradients: Named | None, samples: int) -> None:
        self.last_batch = samples
        if gradients is None:
            return
        before, self.samples = self.samples, 0  # a mean that is left half updated counts for nothing
        part = samples / (before + samples)
        for mean, gradient in self._beside_means(gradients):
            if before:
                mean.lerp_(gradient.float(), part)
            else:
                mean.copy_(gradient)
        for name in self.pending.keys() - gradients.keys():
            if not before:
                self.pending[name].zero_()
            elif name in self.used:
                self.pending[name].mul_(1 - part)
        self.samples, self.used = before + samples, {*(self.used if before else ()), *gradients}

    def contribution(self) -> Payload:
        if self._has_unseen_edits:
            super().adopt_edits()
        return super().contribution()

    def _beside_means(self, gradients: Named) -> Iterator[Pair]:
        dense = {name: gradient for name, gradient in gradients.items() if gradient.layout == torch.strided}
        yield from self.replica.weights.placement.side_by_side(self.pending, dense)
        for name in gradients.keys() - dense.keys():
            yield self.pending[name], gradients[name].to(self.pending[name].device).float().to_dense()

    def _copy_tensors(self) -> Named:
        return {name: plain_copy(mean) for name, mean in self.pending.items()}

    def _load_tensors(self, tensors: Named) -> None:
        copy_into(self.pending, tensors)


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
        offload: Keeps all but the model and its gradients in host memory, where `inner` then takes its steps.
        checkpoint_dir: It resumes from this folder, and saves there in the background and when the Averager closes.
        when_alone: "raise" for `RunEnded` once the others have left, or "wait" until more arrive.
    """

    _work_type = GatheredGradients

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
        offload: bool = False,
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
            offload=offload,
            checkpoint_dir=checkpoint_dir,
            when_alone=when_alone,
            terms=terms,
            target_batch_size=target,
        )

    def _settings(self, replica: Replica) -> Tree:
        return {"groups": self._wrapped.hyperparameters(), "max_grad_norm": self._max_grad_norm}

    def _advance(self, work: GatheredGradients, stepper: Stepper) -> None:
        if not (target := self._constants.target_batch_size):
            stepper.take_step(after_catching_up=True)
            return
        # The leader's answer costs a round trip, which is worth it only when the step may be near.
        status = stepper.publish(confirm=work.samples + work.last_batch >= self._usual_samples)
        if status.donors:
            stepper.catch_up.to_head(returning=True)
        elif status.due or work.samples >= target:
            self._usual_samples = work.samples
            stepper.take_step(after_catching_up=False)
