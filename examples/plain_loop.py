"""A plain PyTorch loop that learns to tell a disc from its surroundings. In two terminals:

python examples/plain_loop.py --output runs/a --listen 127.0.0.1:7700
python examples/plain_loop.py --output runs/b --join 127.0.0.1:7700
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from averager_client import Averager, SwarmOptimizer

BATCH_SIZE = 32


def draw_batch(generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    points = torch.randn(BATCH_SIZE, 2, generator=generator)
    return points, (points.norm(dim=1) < 1.2).long()


def train(averager: Averager, options: argparse.Namespace) -> None:
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))
    inner = torch.optim.AdamW(model.parameters(), lr=1e-2)
    optimizer = SwarmOptimizer(
        model, inner, averager, batch_size=BATCH_SIZE, target_batch_size=options.target_batch_size
    )
    if options.resume:
        optimizer.load_state_dict(torch.load(options.resume, weights_only=True))  # the weights are in it too
    data_order = torch.Generator().manual_seed(averager.seed)
    options.output.mkdir(parents=True, exist_ok=True)

    while (step := optimizer.swarm_step) < options.steps:
        points, labels = draw_batch(data_order)
        optimizer.zero_grad()
        loss = cross_entropy(model(points), labels)
        loss.backward()
        optimizer.log(loss=loss)
        optimizer.step()

        # A batch may lead to no step, or to several when this trainer has had to catch up.
        if optimizer.swarm_step // options.every > step // options.every:
            print(f"step {optimizer.swarm_step}: loss {loss.item():.3f}")
            torch.save(optimizer.state_dict(), options.output / f"step-{optimizer.swarm_step}.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--listen", help="HOST:PORT for others to join")
    parser.add_argument("--join", default=(), help="HOST:PORT of any peer of the swarm")
    parser.add_argument("--output", type=Path, required=True, help="this trainer's own directory")
    parser.add_argument("--resume", type=Path, help="a checkpoint")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--every", type=int, default=50, help="log and save at these steps")
    parser.add_argument("--target-batch-size", type=int)
    options = parser.parse_args()
    with Averager("plain-loop", listen=options.listen, join=options.join, compression="fp16") as averager:
        train(averager, options)


if __name__ == "__main__":
    main()
