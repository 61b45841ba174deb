"""A model and optimizers for the adapters' tests. With each, a swarm step takes three calls of `step()`."""

import torch

from averager_client import DiLoCo, SwarmOptimizer

BATCHES_A_STEP = 3
POINTS = [torch.tensor([x]) for x in (0.5, -1.0, 1.5, 2.0)]  # an epoch is far shorter than a run
UNEVEN_POINTS = [torch.tensor([x]) for x in (10.0, 0.0, 0.0)]  # clipping each gradient leaves a third of the limit


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(1))
        self.losses = []

    def forward(self, x):
        loss = (self.slope * x - x).square().mean()
        self.losses.append(loss.item())
        return {"loss": loss}


def gathering(model, averager, **options):
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    halving = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)
    return SwarmOptimizer(
        model, inner, averager, batch_size=1, target_batch_size=BATCHES_A_STEP, scheduler=halving, **options
    )


def plain_gathering(model, averager, **options):
    """A step moves the slope by the mean gradient."""
    inner = torch.optim.SGD(model.parameters(), lr=1.0)
    return SwarmOptimizer(model, inner, averager, batch_size=1, target_batch_size=BATCHES_A_STEP, **options)


def diloco(model, averager):
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    return DiLoCo(model, inner, averager, batch_size=1, local_steps=BATCHES_A_STEP)
