"""A GPU idles whenever the host waits for it, so a step may wait only a few times, whatever the model."""

import itertools

import pytest
from torch import nn

from averager.wire.vector import LARGEST_CHUNK
from tests.client.optim.learners import WIDTH, Learner, adamw, batch, seeded
from tests.hardware import second_device
from tests.hardware.settings import each_codec, each_kind_of_codec, each_wrapper

pytestmark = pytest.mark.devices("second")

A_FEW = 16


@pytest.fixture(autouse=True)
def _whole_vectors(monkeypatch):
    """Each chunk is one copy to the host. Their number follows from the bytes and the link, so it is held fixed."""
    monkeypatch.setattr("averager.swarm.planning.plan_builder.chunk_values", lambda *_: LARGEST_CHUNK)


def network(layers):
    """No two matrices have one shape, so PowerSGD cannot batch them."""
    widths = range(WIDTH, WIDTH + layers + 1)
    blocks = (nn.Sequential(nn.Linear(n, m), nn.BatchNorm1d(m)) for n, m in itertools.pairwise(widths))
    return nn.Sequential(*blocks, nn.Linear(widths[-1], 4))


def waits_in_a_step(swarm, layers, kind, **options):
    """On all threads. The first step is left out, since it hashes the model."""
    averager = swarm.trainer(f"{layers} layers", min_trainers=1, **options)
    learner = Learner(averager, seeded(lambda: network(layers)), adamw, kind=kind)
    learner.step(batch(0))
    learner.backward(batch(1))
    before = second_device.waits()
    learner.optimizer.step()
    return second_device.waits() - before


@each_codec
@each_wrapper(local_steps=1)
def test_a_step_waits_as_often_for_53_layers_as_for_one(swarm, kind, compression):
    one, many = (waits_in_a_step(swarm, layers, kind, compression=compression) for layers in (1, 53))
    assert one == many <= A_FEW


@each_wrapper(local_steps=1)
def test_so_it_does_with_a_server_and_a_clipped_reduction(any_swarm, kind):
    one, many = (waits_in_a_step(any_swarm, layers, kind, reduction="clipped") for layers in (1, 53))
    assert one == many <= A_FEW


@each_kind_of_codec
@each_wrapper(local_steps=1)
def test_so_it_does_on_mps_where_every_copy_waits(swarm, kind, compression):
    most = 14 if compression == "topk:3%" else 53  # that fit in one chunk, since top-k pads each tensor to a tile
    with second_device.as_strict_as_mps():
        one, many = (waits_in_a_step(swarm, layers, kind, compression=compression) for layers in (1, most))
    assert one == many <= 2 * A_FEW


@each_wrapper(local_steps=1)
def test_logging_tensors_adds_no_wait(swarm, kind):
    def waits_with(names):
        learner = Learner(swarm.trainer(f"with {names}", min_trainers=1), seeded(lambda: network(1)), adamw, kind=kind)
        learner.step(batch(0))
        learner.backward(inputs := batch(1))
        before = second_device.waits()
        learner.optimizer.log(**dict.fromkeys(names, inputs.max()))
        learner.optimizer.step()
        waits = second_device.waits() - before
        assert learner.optimizer.metrics == dict.fromkeys(names, inputs.max().item())
        return waits

    assert waits_with("abc") == waits_with("")
