"""A small transformer that predicts the next byte, and the recipe that trains it."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

BYTE_VALUES = 256
CONTEXT = 32
WIDTH = 64
HEADS = 4
LAYERS = 2
LEARNING_RATE = 1e-2
MAX_HELD_OUT_WINDOWS = 1024


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(BYTE_VALUES, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(_Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTE_VALUES))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss, in nats a byte, of predicting each byte of the windows from those before it."""
        inputs, targets = windows[:, :-1], windows[:, 1:]
        logits = self.head(self.blocks(self.bytes(inputs) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.attention_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        attended: Tensor = hidden + self.attention_out(self._attend(hidden))
        transformed: Tensor = attended + self.mlp(attended)
        return transformed

    def _attend(self, hidden: Tensor) -> Tensor:
        query, key, value = self.attention_in(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return attended.transpose(1, 2).flatten(2)


def make_optimizer(model: nn.Module, steps: int) -> tuple[Optimizer, LRScheduler]:
    """AdamW, warming up for a tenth of the run and then slowing down in a straight line."""
    optimizer = AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = LambdaLR(optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps))
    return optimizer, schedule


def random_batches(content: bytes, batch_size: int, seed: int) -> Iterator[Tensor]:
    windows = _windows(content, stride=1)
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield windows[torch.randint(len(windows), (batch_size,), generator=generator)].long()


@torch.no_grad()
def held_out_loss(model: nn.Module, content: bytes) -> float:
    windows = _windows(content, stride=max(CONTEXT, len(content) // MAX_HELD_OUT_WINDOWS))
    return float(model(windows.long()))


def _windows(content: bytes, stride: int) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).unfold(0, CONTEXT + 1, stride)
