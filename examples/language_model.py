"""A small language model that volunteers train on a text. docs/organising.md goes with it.

AVERAGER_SECRET=INVITE python examples/language_model.py --text manual.txt   trains until the run ends
python examples/language_model.py --weights model.safetensors               continues a text with a pulled model
"""

import argparse
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.data import DataLoader, TensorDataset

from averager_client import Averager, DiLoCo, RunEnded, SwarmSampler

BYTE_VALUES, CONTEXT, WIDTH, HEADS, LAYERS = 256, 64, 96, 4, 3
BATCH_SIZE = 16
WARMUP_BATCHES = 40


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.attention_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attention_in(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class LanguageModel(nn.Module):
    """It predicts each byte of a text from those before it."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(BYTE_VALUES, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTE_VALUES))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.bytes(inputs) + self.positions.weight[: inputs.shape[1]]))


def windows_of(text: bytes) -> TensorDataset:
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
    return TensorDataset(windows[:, :-1], windows[:, 1:])


def train(averager: Averager, data: TensorDataset, steps: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)  # trainers that start alike have nothing to fetch
    model = LanguageModel().to(device)
    inner = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
    optimizer = DiLoCo(
        model,
        inner,
        averager,
        batch_size=BATCH_SIZE,
        scheduler=torch.optim.lr_scheduler.LinearLR(inner, 1 / WARMUP_BATCHES, total_iters=WARMUP_BATCHES),
        local_steps=20,  # these four, with top-k, are the settings for home links
        fragments=2,
        overlap=True,
        outer_lr=1.5,
        offload=True,
        when_alone="wait",
    )
    optimizer.sync()  # a latecomer starts from the run's weights
    for inputs, targets in DataLoader(data, BATCH_SIZE, sampler=SwarmSampler(len(data), averager)):
        if (step := optimizer.swarm_step) >= steps:
            break
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs.to(device).long()).flatten(0, 1), targets.to(device).long().flatten())
        loss.backward()
        optimizer.log(loss=loss)
        optimizer.step()
        if optimizer.swarm_step != step and "loss" in optimizer.metrics:
            print(f"step {optimizer.swarm_step}: the run's loss is {optimizer.metrics['loss']:.3f}", flush=True)


@torch.no_grad()
def continue_text(weights: Path, text: bytes = b"A function is ", length: int = 200) -> str:
    model = LanguageModel()
    model.load_state_dict(safetensors.torch.load_file(weights))
    for _ in range(length):
        logits = model(torch.tensor([list(text[-CONTEXT:])]))[0, -1]
        text += bytes(torch.multinomial((logits / 0.7).softmax(0), 1).tolist())
    return text.decode("ascii", errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--text", type=Path, help="the text to learn, of which every trainer has the same copy")
    task.add_argument("--weights", type=Path, help="a file from `averager pull`")
    parser.add_argument("--steps", type=int, default=1000, help="leave at this swarm step")
    options = parser.parse_args()
    if options.weights:
        print(continue_text(options.weights))
        return
    data = windows_of(options.text.read_bytes())
    try:
        with Averager(compression="topk:3%") as averager:  # the invite says where the swarm is, and which run to join
            train(averager, data, options.steps)
    except RunEnded as reason:
        print(reason)
    except KeyboardInterrupt:
        print("You have left the run. Start again whenever you like.")


if __name__ == "__main__":
    main()
