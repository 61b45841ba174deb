"""Synchronous training: every step applies the run's mean gradient."""

import logging

import torch

from averager.config.values import parse_number, parse_switch
from averager.replica.replica import Replica, Tree
from averager_client._optim.arguments import Folder, Optimizers, Schedulers, parse_target, require_instance
from averager_client._optim.base import SwarmWrapper
from averager_client._optim.pace import BySamples, EveryBatch
from averager_client._optim.work.gradients import GatheredGradients, OverlappedGradients
from averager_client._rounds.averager import Averager

logger = logging.getLogger("averager")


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
        overlap: Gathers the next step's gradients while this one's travel, which makes them one step stale.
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
        offload: bool = False,
        overlap: bool = False,
        checkpoint_dir: Folder = None,
        when_alone: str = "raise",
    ) -> None:
        require_instance(averager, Averager, "averager")
        target, overlap = parse_target(target_batch_size), parse_switch(overlap, "overlap")
        self._max_grad_norm = None if max_grad_norm is None else parse_number(max_grad_norm, "max_grad_norm", 1e-30)
        if averager._trainer.compression.is_sparse:
            logger.warning(
                "Top-k is made for DiLoCo's changes, and learns poorly from gradients. Try int4 or PowerSGD."
            )
        super().__init__(
            model,
            inner,
            averager,
            batch_size=batch_size,
            scheduler=scheduler,
            offload=offload,
            checkpoint_dir=checkpoint_dir,
            when_alone=when_alone,
            work_type=OverlappedGradients if overlap else GatheredGradients,
            advance=(BySamples(target) if target else EveryBatch()).advance,
            terms=f"SwarmOptimizer with target_batch_size={target or None}",
            target_batch_size=target,
            overlap=overlap,
        )

    def _settings(self, replica: Replica) -> Tree:
        return {"groups": self._wrapped.hyperparameters(), "max_grad_norm": self._max_grad_norm}
