"""Runs in each trainer's container, with that trainer's settings: `python - INDEX TRAINERS`."""

import os
import sys

import torch

from averager_client import Averager

SIDE = 1024  # a million values make several chunks, and shares for every peer
TOLERANCE = 0.02  # of the largest value: int8 and bfloat16 each round by 0.4%, on the way there and on the way back


def gradient(index: int) -> dict[str, torch.Tensor]:
    """The matrix has rank 1, so PowerSGD at rank 4 must reproduce the mean of up to four."""
    generator = torch.Generator().manual_seed(index)
    column, row, bias = torch.rand(3, SIDE, generator=generator) * 2 - 1
    return {"matrix": torch.outer(column, row), "bias": bias}


def main(index: int, trainers: int) -> None:
    dtype = getattr(torch, os.environ["DTYPE"])
    weights = [1.0 + 2 * other for other in range(trainers)]
    tensors = {name: tensor.to(dtype) for name, tensor in gradient(index).items()}
    settings = {"peer": os.environ["PEER"], "compression": os.environ["COMPRESSION"]}
    with Averager(f"mean of {os.environ['RUN']}", min_trainers=trainers, timeout=300, **settings) as averager:
        result = averager.average(tensors, weight=weights[index])

    assert result.total_weight == sum(weights), result
    for name, found in tensors.items():
        expected = sum(weight * gradient(other)[name] for other, weight in enumerate(weights)) / sum(weights)
        assert found.dtype == dtype
        torch.testing.assert_close(found.float(), expected, rtol=0, atol=TOLERANCE * expected.abs().max().item())
    print(result.round)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
