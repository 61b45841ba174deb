"""How much training a round in the background costs."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from averager_client import Averager


@dataclass(frozen=True)
class Overlap:
    round_seconds: float  # From `average_async` until `result` has returned.
    compute_seconds: float  # That the training steps done meanwhile take without a round.


def measure_overlap(averager: Averager, tensors: list[torch.Tensor]) -> Overlap:
    """The steps are small, so that they often need the interpreter's lock, as the round does."""
    step = _training_step()
    step()
    start, future, steps = time.monotonic(), averager.average_async(tensors), 0
    while not future.done():
        step()
        steps += 1
    future.result()
    middle = time.monotonic()
    for _ in range(steps):
        step()
    return Overlap(middle - start, time.monotonic() - middle)


def _training_step() -> Callable[[], None]:
    layer, batch = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True), torch.randn(8, 64, 128)
    optimizer = torch.optim.AdamW(layer.parameters())

    def step() -> None:
        optimizer.zero_grad()
        layer(batch).square().mean().backward()
        optimizer.step()

    return step
