"""What all systems share: the demo's model from one seed, and one inner optimizer."""

from dataclasses import dataclass
from typing import Self

import torch
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from averager_client.demo._model import LEARNING_RATE, Transformer

BATCH_SIZE = 24
WARMUP_STEPS = 10
POWERSGD_RANK = 4


@dataclass(frozen=True)
class Recipe:
    model: torch.nn.Module
    inner: Optimizer
    scheduler: LRScheduler

    @classmethod
    def fresh(cls) -> Self:
        """The learning rate does not decay, since nobody knows how many steps a system will need."""
        torch.manual_seed(0)
        model = Transformer()
        inner = AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95), fused=True)
        return cls(model, inner, LambdaLR(inner, lambda step: min((step + 1) / WARMUP_STEPS, 1)))

    def backward(self, batch: torch.Tensor) -> None:
        self.model.zero_grad()
        self.model(batch).backward()

    def update(self) -> None:
        self.inner.step()
        self.scheduler.step()
