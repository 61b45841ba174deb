"""`Averager.average` for a trainer that has several ranks."""

from collections.abc import Callable

import torch

from averager.compression.compressors.base import Named, shapes_of
from averager.compression.vectors import saturate
from averager.errors import TensorError
from averager_client._ranks.ranks import Ranks
from averager_client._rounds.inputs import Inputs
from averager_client._rounds.results import RoundResult


def average_across(
    ranks: Ranks, read_arguments: Callable[[], tuple[Inputs, float]], average: Callable[[Named, float], RoundResult]
) -> RoundResult:
    """The trainer contributes its ranks' mean, with the sum of their weights. Only rank 0 calls `average`."""
    own: list[Inputs] = []

    def describe() -> tuple[object, float]:
        inputs, weight = read_arguments()
        own.append(inputs)
        return shapes_of(inputs.tensors), weight

    described, [inputs] = ranks.agree("average()", describe), own
    weights = [weight for _, weight in described]
    if any(shapes != described[0][0] for shapes, _ in described):
        raise TensorError("The ranks of this trainer have given tensors of different names or shapes.")
    means = {name: tensor.to(torch.float32, copy=True) for name, tensor in inputs.tensors.items()}
    for mean in means.values():
        ranks.mix(mean, weights)
    result = ranks.delegate("average()", lambda: average(means, sum(weights)))
    for mean in means.values():
        ranks.broadcast(mean)
    with torch.inference_mode():
        saturate([inputs.tensors[name].copy_(mean) for name, mean in means.items()])
        inputs.write_back()
    return result
