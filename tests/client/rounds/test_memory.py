"""A call in which memory runs out either counts and returns, or raises and has changed nothing."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import noise, start

SHAPE = 1024, 512  # larger than a band, the bounded piece in which results are written


class RunsOut(TorchDispatchMode):
    """On this thread, only so many new tensors of the matrix's size can be had."""

    def __init__(self, allocations):
        super().__init__()
        self._left = allocations

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape.numel() >= SHAPE[0] * SHAPE[1]:
            self._left -= operator._schema.returns[0].alias_info is None
        if self._left < 0:
            raise torch.OutOfMemoryError
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weight", [1, 0])
def test_powersgd_runs_out_of_memory_before_it_is_counted_or_not_at_all(swarm, weight, dtype):
    short, other = swarm.trainers(2, compression="powersgd:2")
    others_call = start(other.average, [noise(*SHAPE)])
    before = noise(*SHAPE, seed=1).to(dtype)
    tensor = before.clone()
    for allocations in itertools.count():
        try:
            with RunsOut(allocations):
                result = short.average([tensor], weight=weight)
            break
        except torch.OutOfMemoryError:
            assert tensor.equal(before)
            assert short.state_dict()["keys"] == {}
            assert short.status()["runs"]["default"]["trainers"][0]["rounds"] == 0

    assert result.round == others_call.result().round
    assert bool(allocations) == bool(weight)  # only receiving needs nothing that large
