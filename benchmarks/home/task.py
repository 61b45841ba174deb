"""What is learnt: the demo's model, on the source of Python's standard library."""

import functools
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from averager_client.demo._model import Transformer, held_out_loss, random_batches
from averager_client.demo._text import Text
from benchmarks.home.methods import BATCH_SIZE

LEARNING_RATE = 6e-3


@functools.cache
def _text() -> Text:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return Text.split("Python's standard library", b"".join(path.read_bytes() for path in files))


def fresh(seed: int, learning_rate: float = LEARNING_RATE) -> tuple[Transformer, torch.optim.Optimizer]:
    torch.manual_seed(seed)
    model = Transformer()
    return model, torch.optim.AdamW(model.parameters(), lr=learning_rate, fused=True)


def batches(seed: int, trainer: int) -> Iterator[torch.Tensor]:
    return random_batches(_text().training, BATCH_SIZE, 1000 * seed + trainer)


def score(model: torch.nn.Module) -> float:
    return held_out_loss(model, _text().held_out)
