"""What the tests of hardware cross."""

import functools

import pytest

from averager_client import DiLoCo, SwarmOptimizer

CODECS = ["fp32", "fp16", "bf16", "int8", "int4", "topk:3%", "powersgd:2", "powersgd:2+fp16", "powersgd:2+bf16"]

each_codec = pytest.mark.parametrize("compression", CODECS)
each_kind_of_codec = pytest.mark.parametrize("compression", ["fp32", "int8", "topk:3%", "powersgd:2"])


def each_wrapper(local_steps):
    swarm = functools.partial(SwarmOptimizer, max_grad_norm=1.0)
    diloco = functools.partial(DiLoCo, local_steps=local_steps)
    return pytest.mark.parametrize("kind", [swarm, diloco], ids=["swarm", "diloco"])
