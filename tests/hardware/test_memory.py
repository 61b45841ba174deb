"""Peak bytes on the device for each parameter of a bf16 model under AdamW. Its batches are too small to count."""

import functools
import gc

import pytest
import torch
from torch import nn

from averager.compression import crossing
from averager_client import DiLoCo, SwarmOptimizer
from tests import hardware
from tests.client.optim.learners import WIDTH, Learner, Loop, adamw, alone, batch, miss, seeded, through_a_file, train
from tests.hardware import second_device
from tests.hardware.settings import each_codec, each_kind_of_codec

pytestmark = pytest.mark.devices("second", "cuda")

HIDDEN, LAYERS = 256, 24
PARAMETERS = LAYERS * HIDDEN**2 + (WIDTH + 4) * HIDDEN

swarm_optimizer = functools.partial(SwarmOptimizer, max_grad_norm=1.0, target_batch_size=16)
diloco = functools.partial(DiLoCo, local_steps=2)


def network(seed=0):
    def build():
        layers = (nn.Linear(HIDDEN, HIDDEN, bias=False) for _ in range(LAYERS))
        return nn.Sequential(nn.Linear(WIDTH, HIDDEN, bias=False), *layers, nn.Linear(HIDDEN, 4, bias=False)).bfloat16()

    return seeded(build, seed)


def take_peak_bytes():
    if hardware.device != "cuda":
        return second_device.take_peak_bytes()
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def peak_of(story):
    """Above what the device holds now. The workspaces of CUDA's libraries are allocated first."""
    Loop(network()).step(batch(0))
    gc.collect()
    take_peak_bytes()
    before = take_peak_bytes()
    story()
    return (take_peak_bytes() - before) / PARAMETERS


def without_averager():
    """In its thriftiest form: torch's default has a temporary as large as the model."""
    loop = Loop(network(), functools.partial(adamw, foreach=False))
    for step in range(3):
        loop.step(batch(step))


class OnHost(Learner):
    """A fellow trainer that takes none of the device's memory."""

    def __init__(self, averager, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hardware, "device", "cpu")
            super().__init__(averager, network(seed=1), adamw, **options)

    def backward(self, inputs):
        self.optimizer.zero_grad()
        self.loss(self.model, inputs.cpu()).backward()


def a_trainers_life(swarm, folder, received, kind, compression, **options):
    """It steps, donates a snapshot, replays steps, takes a snapshot in, saves and loads."""
    own = alone(swarm, network(), adamw, kind=kind, compression=compression, checkpoint_dir=folder, **options)
    train([own], 2)
    other = OnHost(swarm.trainer(min_trainers=1, compression=compression), kind=kind)
    other.optimizer.sync()
    for is_replayed in True, False:
        miss(own, [other], 2)
        if not is_replayed:
            other.optimizer._life.started[1]._recorder.journal.clear()
        own.optimizer.sync()
    assert received == ["snapshot", "step", "snapshot"]
    other.averager.close()
    own.optimizer.load_state_dict(through_a_file(own))
    train([own], 2)
    own.averager.close()


@each_codec
def test_an_offloaded_swarm_optimizer_needs_next_to_nothing_beside_the_model_and_its_gradients(
    swarm, tmp_path, received, compression
):
    peak = peak_of(lambda: a_trainers_life(swarm, tmp_path, received, swarm_optimizer, compression, offload=True))
    assert 4 <= peak <= 4.5


@each_kind_of_codec
def test_offloaded_diloco_needs_what_plain_pytorch_does(swarm, tmp_path, received, compression):
    plain = peak_of(without_averager)
    peak = peak_of(lambda: a_trainers_life(swarm, tmp_path, received, diloco, compression, offload=True))
    assert 8 <= peak <= 1.1 * plain


@pytest.mark.parametrize(("kind", "in_float32"), [(swarm_optimizer, 4), (diloco, 6)], ids=["swarm", "diloco"])
def test_without_offload_there_is_one_of_each_tensor(swarm, tmp_path, received, kind, in_float32):
    """Masters, two moments and what is sent; under DiLoCo also the shared weights and their momentum."""
    peak = peak_of(lambda: a_trainers_life(swarm, tmp_path, received, kind, "fp16"))
    assert peak < 4 + 4 * in_float32 + 2  # a chunk's temporaries are 1.4 bytes a parameter of so small a model


@pytest.mark.devices("second")
@pytest.mark.parametrize("kind", [swarm_optimizer, diloco], ids=["swarm", "diloco"])
def test_a_device_that_runs_out_of_memory_is_told_of_offload_which_then_fits(swarm, kind):
    plain, offloaded = (
        alone(swarm, network(), adamw, run=str(offload), kind=kind, offload=offload) for offload in (False, True)
    )
    with second_device.with_room_for(10 * PARAMETERS):
        train([offloaded], 2)
    with second_device.with_room_for(10 * PARAMETERS), pytest.raises(torch.OutOfMemoryError, match="offload=True"):
        train([plain], 2)
    train([plain], 2)
    assert plain.optimizer.swarm_step == offloaded.optimizer.swarm_step == 1


@pytest.mark.devices("second")
def test_values_cross_in_pinned_batches_with_one_wait_for_each(swarm, monkeypatch):
    batches = 6
    monkeypatch.setattr(crossing, "_BATCH_BYTES", batch_bytes := 2 * HIDDEN**2 * LAYERS // batches)
    train([learner := alone(swarm, network(), adamw, offload=True)], 1)
    learner.backward(batch(1))
    second_device.take_peak_pinned_bytes()
    before = second_device.waits()

    learner.optimizer.step()

    assert batch_bytes <= second_device.take_peak_pinned_bytes() <= 3 * batch_bytes
    assert second_device.waits() - before <= 3 * (batches + 1) + 2  # the weights out, the gradients out, the weights in
