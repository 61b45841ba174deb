"""The trainer of compose.yaml. It learns to tell the arms of a spiral apart, until it is stopped.

As a volunteer's script should, it goes on from wherever the run is, and waits for company when the others have left.
"""

import hashlib
import math
import os
import signal
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from averager_client import Averager, SwarmOptimizer

ARMS = 3
WIDTH = 96
BATCH_SIZE = 64
EVALUATION_SIZE = 1024


def spiral(size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Random points, and the arm that each lies on."""
    arms, radii = torch.randint(ARMS, (size,)), torch.rand(size)
    angles = 2 * math.pi * (arms / ARMS + radii) + 0.2 * torch.randn(size)
    return (3 * radii * torch.stack([angles.cos(), angles.sin()])).T.to(dtype), arms


@torch.no_grad()
def evaluate(model: nn.Module, dtype: torch.dtype) -> float:
    points, arms = spiral(EVALUATION_SIZE, dtype)
    return cross_entropy(model(points), arms).item()


def fingerprint(model: nn.Module) -> str:
    """Of the weights rounded to bfloat16, so that float32 and bfloat16 replicas can be compared."""
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().bfloat16()
    return hashlib.sha256(weights.view(torch.uint8).numpy()).hexdigest()[:16]


def train(averager: Averager, dtype: torch.dtype, report_every: int) -> None:
    torch.manual_seed(averager.seed)  # its own data, and its own weights until it has met the others
    model = nn.Sequential(nn.Linear(2, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, ARMS))
    model.to(dtype)
    inner = torch.optim.AdamW(model.parameters(), lr=5e-3)
    optimizer = SwarmOptimizer(model, inner, averager, batch_size=BATCH_SIZE, when_alone="wait")
    optimizer.sync()
    print(f"starting at step {optimizer.swarm_step}  loss {evaluate(model, dtype):.3f}")

    while True:
        points, arms = spiral(BATCH_SIZE, dtype)
        loss = cross_entropy(model(points), arms)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if optimizer.last_result and optimizer.swarm_step % report_every == 0:
            step, trainers = optimizer.swarm_step, len(optimizer.last_result.trainers)
            print(f"step {step}  trainers {trainers}  loss {loss.item():.3f}  weights {fingerprint(model)}")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # leave the run cleanly on `docker stop`
    run, peer, compression = os.environ["RUN"], os.environ["PEER"], os.environ["COMPRESSION"]
    with suppress(KeyboardInterrupt), Averager(run, peer=peer, compression=compression) as averager:
        train(averager, getattr(torch, os.environ["DTYPE"]), int(os.environ["REPORT_EVERY"]))


if __name__ == "__main__":
    main()
