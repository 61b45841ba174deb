"""Transformer-shaped float32 tensors whose mean over the peers is known to each of them."""

import math
from dataclasses import dataclass

import torch

Shape = tuple[int, ...]

RANK = 4


def transformer_shapes(values: int, layers: int) -> list[Shape]:
    """About `values` in all: three quarters in the layers, and a vocabulary that takes up the rest."""
    if not layers:
        return [(math.isqrt(values), math.isqrt(values))]
    width = 8 * max(1, round(math.sqrt(0.75 * values / (12 * layers)) / 8))
    norm: list[Shape] = [(width,), (width,)]
    attention = [*norm, *_linear(width, 3 * width), *_linear(width, width)]
    feed_forward = [*norm, *_linear(width, 4 * width), *_linear(4 * width, width)]
    positions = (width, width)
    body = [positions, *norm, *(attention + feed_forward) * layers, *norm]
    vocabulary = max(1, round((values - sum(map(math.prod, body))) / (2 * width + 1)))
    return [(vocabulary, width), *body, *_linear(width, vocabulary)]


def _linear(inputs: int, outputs: int) -> list[Shape]:
    return [(outputs, inputs), (outputs,)]


@dataclass(frozen=True)
class _Factors:
    left: torch.Tensor
    own_right: torch.Tensor
    mean_right: torch.Tensor


class Gradients:
    """One peer's tensors, each the product of a left factor that all peers share and its own right factor.

    The mean thus has rank `RANK`, so PowerSGD must get it right too. And filling and checking need no
    second copy of the tensors, which would blur the figure for memory.
    """

    def __init__(self, shapes: list[Shape], peer: int, peers: int, *, symmetric: bool = False) -> None:
        """`symmetric` puts the peers at even steps along one line, so that their median is their mean too."""
        generator = torch.Generator().manual_seed(0)
        self.tensors = [torch.zeros(shape) for shape in shapes]
        self._factors = []
        for matrix in self._matrices():
            left = torch.randn(matrix.shape[0], RANK, generator=generator)
            rights = torch.randn(peers, RANK, matrix.shape[1], generator=generator)
            if symmetric:
                rights = rights[0] + torch.linspace(-0.5, 0.5, peers).view(-1, 1, 1) * rights[1]
            self._factors.append(_Factors(left, rights[peer], rights.mean(dim=0)))

    def fill(self, scale: float) -> None:
        for matrix, factors in zip(self._matrices(), self._factors, strict=True):
            torch.mm(factors.left, scale * factors.own_right, out=matrix)

    def error(self, scale: float) -> float:
        """The worst distance from the mean, as a fraction of the largest value. Overwrites the tensors."""
        largest = _largest(self.tensors)
        for matrix, factors in zip(self._matrices(), self._factors, strict=True):
            matrix.addmm_(factors.left, factors.mean_right, alpha=-scale)
        return float(_largest(self.tensors) / largest)

    def _matrices(self) -> list[torch.Tensor]:
        return [tensor.view(len(tensor), -1) for tensor in self.tensors]


def _largest(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The largest magnitude, or NaN if there is one."""
    return torch.stack([bound for tensor in tensors for bound in tensor.aminmax()]).abs().max()
