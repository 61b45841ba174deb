"""The ways to train that are compared."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from averager_client import Averager, DiLoCo, SwarmOptimizer

BATCH_SIZE = 8
LOCAL_STEPS = 20
TARGET_BATCH_SIZE = 256


class Stepping(NamedTuple):
    step: Callable[[], object]  # takes in the model's gradients
    swarm_step: Callable[[], int] = lambda: 0
    shared_weights: Callable[[], AbstractContextManager[None]] = nullcontext
    sync: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Method:
    title: str
    kind: Callable[..., SwarmOptimizer | DiLoCo] | None = None  # None for one trainer alone
    compression: str = "fp32"
    options: dict[str, Any] = field(default_factory=dict)

    def wrap(
        self, model: torch.nn.Module, inner: Optimizer, scheduler: LRScheduler | None, join: Callable[..., Averager]
    ) -> Stepping:
        if self.kind is None:
            return Stepping(lambda: (inner.step(), scheduler and scheduler.step()))
        averager = join(compression=self.compression)
        optimizer = self.kind(model, inner, averager, batch_size=BATCH_SIZE, scheduler=scheduler, **self.options)
        return Stepping(optimizer.step, lambda: optimizer.swarm_step, optimizer.shared_weights, optimizer.sync)


_LOCAL = {"local_steps": LOCAL_STEPS}
_PLAIN = _LOCAL | {"outer_lr": 1.0, "outer_momentum": 0.0}
_STREAMING = _LOCAL | {"fragments": 2, "overlap": True}
_GATHERED = {"target_batch_size": TARGET_BATCH_SIZE}
_POWERSGD = "powersgd:4+fp16"

METHODS = {
    "alone": Method("one trainer alone"),
    "exact": Method("SwarmOptimizer, fp32", SwarmOptimizer),
    "int4": Method("SwarmOptimizer, int4", SwarmOptimizer, "int4"),
    "stale": Method("SwarmOptimizer, fp32, overlap", SwarmOptimizer, options={"overlap": True}),
    "powersgd": Method("SwarmOptimizer, PowerSGD, target", SwarmOptimizer, _POWERSGD, _GATHERED),
    "powersgd-overlap": Method(
        "SwarmOptimizer, PowerSGD, target, overlap", SwarmOptimizer, _POWERSGD, _GATHERED | {"overlap": True}
    ),
    "diloco-defaults": Method("DiLoCo, fp32, outer 0.7 and 0.9", DiLoCo, options=_LOCAL),
    "diloco": Method("DiLoCo, fp32, outer 1 and 0", DiLoCo, options=_PLAIN),
    "diloco-int8": Method("DiLoCo, int8, outer 1 and 0", DiLoCo, "int8", _PLAIN),
    "topk": Method("DiLoCo, topk, fragments, overlap", DiLoCo, "topk:3%", _STREAMING),
    "topk-faster": Method(
        "DiLoCo, topk, fragments, overlap, outer 1.5", DiLoCo, "topk:3%", _STREAMING | {"outer_lr": 1.5}
    ),
    "topk-target": Method(
        "DiLoCo, topk, fragments, overlap, target",
        DiLoCo,
        "topk:3%",
        _STREAMING | {"target_batch_size": 4 * LOCAL_STEPS * BATCH_SIZE},
    ),
}
