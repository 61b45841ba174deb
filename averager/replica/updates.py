"""What a step does to a replica under each of the two optimizers."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from averager.compression.compressors.base import Named
from averager.compression.devices import stack_on
from averager.replica.buffers import Buffers
from averager.replica.drift import MATMUL_GAP, DriftDetector
from averager.replica.inner import InnerOptimizer
from averager.replica.inner.randomness import seeded
from averager.replica.replica import Replica, Tree
from averager.replica.weights import Weights

_ROW = 1024
_LONGEST_PLAIN_SUM = 4 * _ROW


class GradientReplica(Replica):
    """The mean is a gradient, and the inner optimizer applies it."""

    steps_between_sketches = 16

    def __init__(self, weights: Weights, buffers: Buffers, inner: InnerOptimizer) -> None:
        super().__init__(weights, buffers, inner)
        if inner.wrapped.multiplies_matrices:
            self._drift = DriftDetector(is_elementwise=False, expected_gap=MATMUL_GAP)
        elif not inner.wrapped.is_from_torch:
            self._drift = DriftDetector(is_elementwise=False)

    def restore(self, snapshot: Mapping[str, Any], *, keep_inner: bool = False) -> None:
        super().restore(snapshot, keep_inner=keep_inner)
        self.inner.schedule.advance_to(self.history.step)  # a keeper has no scheduler, and leaves that step to do

    def _update(self, settings: Tree, means: Named, lr_scale: float) -> None:
        if settings["max_grad_norm"] is not None:
            scale(
                means.values(), clipping_factor(list(map(norm_for_clipping, means.values())), settings["max_grad_norm"])
            )
        self.inner.wrapped.set_hyperparameters(settings["groups"])
        with ExitStack() as guards:
            guards.enter_context(self.inner.wrapped.scaling_lr(lr_scale))
            if self.inner.wrapped.runs_foreign_code:
                guards.enter_context(self.buffers.keeping_changes())
                guards.enter_context(seeded(self.history.step, self.weights.device))
            self.inner.step(means)
        self.inner.schedule.advance_to(self.history.step + 1)


class DilocoReplica(Replica):
    """The mean is a change of the weights, and Nesterov momentum applies it to a copy that local steps leave alone."""

    steps_between_sketches = 1

    def __init__(self, weights: Weights, buffers: Buffers, inner: InnerOptimizer) -> None:
        super().__init__(weights, buffers, inner)
        self._anchor = weights.placement.copies(weights.parameters)
        self.outer_state = weights.placement.zeros(self._anchor)

    @property
    def shared_weights(self) -> dict[str, torch.Tensor]:
        return self._anchor

    def _update(self, settings: Tree, means: Named, lr_scale: float) -> None:
        take_outer_step(self._anchor, self.outer_state, settings, means, lr_scale)


def take_outer_step(weights: Named, momenta: Named, settings: Tree, changes: Named, lr_scale: float) -> None:
    """It overwrites the changes."""
    for name, change in changes.items():
        momentum = momenta[name].mul_(settings["momentum"]).add_(change)
        weights[name].sub_(change.add_(momentum, alpha=settings["momentum"]), alpha=settings["lr"] * lr_scale)


def clipping_factor(norms: list[torch.Tensor], max_norm: float) -> torch.Tensor:
    """The one that `clip_grad_norm_` applies to gradients with these norms."""
    norms = norms or [torch.zeros((), device="cpu")]
    return (max_norm / (norm_for_clipping(stack_on(norms[0].device, norms)) + 1e-6)).clamp(max=1.0)


def scale(gradients: Collection[torch.Tensor], factor: torch.Tensor) -> None:
    factors = {device: factor.to(device) for device in {gradient.device for gradient in gradients}}
    for gradient in gradients:
        gradient.mul_(factors[gradient.device])


def norm_for_clipping(tensor: torch.Tensor) -> torch.Tensor:
    """Row by row. On a CPU, `vector_norm` keeps one running sum, which is off by up to 1% after 16 million values."""
    if tensor.numel() <= _LONGEST_PLAIN_SUM:
        norm: torch.Tensor = torch.linalg.vector_norm(tensor)
        return norm
    rows, rest = tensor.reshape(-1).tensor_split([tensor.numel() // _ROW * _ROW])
    squares: torch.Tensor = torch.linalg.vector_norm(rows.view(-1, _ROW), dim=1).square().sum()
    return (squares + rest.square().sum()).sqrt()
