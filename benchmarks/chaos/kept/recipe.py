"""A run whose every step is known beforehand, whoever takes part in it.

All trainers have the same gradient at a step, and fp16 holds it exactly. So the run must equal plain AdamW on one
machine, bit for bit. That also checks a step which a keeper saved and no trainer lived to see.
"""

from collections.abc import Iterator

import torch

from benchmarks.chaos.contributions import digest

COMPRESSION = "fp16"
FOUNDERS_SEED = 0

_WIDTH = 128


class Recipe:
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(4)))
        self.inner = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.inner, gamma=0.9999)

    def set_gradients(self, step: int) -> None:
        generator = torch.Generator().manual_seed(step)
        for parameter in self.model.parameters():
            parameter.grad = torch.randint(-64, 65, parameter.shape, generator=generator) / 64

    def digest(self) -> str:
        """Of the weights, the optimizer's state and the learning rate."""
        tensors = {"lr": torch.tensor(self.inner.param_groups[0]["lr"])}
        for name, parameter in self.model.named_parameters():
            state = sorted(self.inner.state.get(parameter, {}).items())
            tensors |= {name: parameter.detach()} | {f"{name}.{key}": value for key, value in state}
        return digest(tensors)


def true_digests(last_step: int) -> Iterator[str]:
    """From step 0 on."""
    recipe = Recipe(FOUNDERS_SEED)
    for step in range(last_step + 1):
        yield recipe.digest()
        recipe.set_gradients(step)
        recipe.inner.step()
        recipe.scheduler.step()
