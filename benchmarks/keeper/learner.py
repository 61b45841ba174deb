"""A trainer with a transformer's parameters and AdamW. Its model never runs, so two fit on a small machine."""

import math
import time
from typing import Any

import torch

from averager_client import Averager, DiLoCo, SwarmOptimizer
from benchmarks.keeper.rows import Row
from benchmarks.rounds.gradients import transformer_shapes

_LAYERS = 12


class Learner:
    """Lives in the trainer's process."""

    def __init__(self, row: Row, seed: int, options: dict[str, Any]) -> None:
        """`seed` chooses the first weights, and `options` are the `Averager`'s."""
        self._averager = Averager(compression=row.compression, **options)
        self._model, shapes = torch.nn.ParameterList(), transformer_shapes(row.values, _LAYERS)
        torch.manual_seed(seed)
        self._model.extend(torch.randn(shape) for shape in shapes)
        torch.manual_seed(self._averager.seed)
        self._noise = torch.randn(max(map(math.prod, shapes)))
        inner = torch.optim.AdamW(self._model.parameters(), fused=True)
        if row.is_diloco:
            self._optimizer = DiLoCo(self._model, inner, self._averager, batch_size=1, local_steps=1)
        else:
            self._optimizer = SwarmOptimizer(self._model, inner, self._averager, batch_size=1, max_grad_norm=1.0)

    def has_leader(self) -> bool:
        return self._averager.status()["leader"] is not None

    def sync(self) -> int:
        self._optimizer.sync()
        return self._optimizer.swarm_step

    def step(self, compute_s: float) -> int:
        time.sleep(compute_s)
        for parameter in self._model:  # all gradients share their memory
            parameter.grad = self._noise[: parameter.numel()].view_as(parameter)
        self._optimizer.step()
        return self._optimizer.swarm_step
