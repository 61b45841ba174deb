"""Which thread may touch a device, and in which stream."""

import contextlib

import pytest
import torch

from averager_client._optim.catch_up import donor
from tests import hardware
from tests.client.optim.learners import Learner, adamw, alone, assert_same, batch, mlp, normed, train
from tests.client.rounds.gradients import gradients
from tests.hardware import second_device
from tests.hardware.settings import each_kind_of_codec, each_wrapper
from tests.hardware.streams import double_late, in_a_stream_of_its_own
from tests.support import start, wait_until, wait_until_offered

with_streams = pytest.mark.devices("second", "cuda")
like_mps = pytest.mark.devices("second")


@pytest.fixture
def mps():
    with second_device.as_strict_as_mps():
        yield


def on_device(tensors):
    return {name: tensor.to(hardware.device) for name, tensor in tensors.items()}


@contextlib.contextmanager
def on_the_host():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "device", "cpu")
        yield


def average_in_turn(trainer, prepare):
    """Each way of calling follows the other, which hands PowerSGD's state from thread to thread."""
    calls = trainer.average, lambda tensors: trainer.average_async(tensors).result()
    rounds = [prepare(gradients(seed)) for seed in range(3)]
    for index, tensors in enumerate(rounds):
        double_late(*tensors.values())
        calls[index % 2](tensors)
    return rounds, trainer.state_dict()["keys"]


def assert_averages_as_on_the_host(swarm, compression):
    trainers = (swarm.trainer(run, min_trainers=1, compression=compression) for run in ("device", "host"))
    found, expected = map(average_in_turn, trainers, (on_device, dict))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4, check_device=False)


@with_streams
@each_kind_of_codec
def test_averaging_is_ordered_after_the_callers_stream(any_swarm, compression):
    with in_a_stream_of_its_own():
        assert_averages_as_on_the_host(any_swarm, compression)


@with_streams
def test_a_snapshot_is_ordered_after_the_stream_that_trains(swarm):
    veteran, newcomer = alone(swarm), alone(swarm)
    with newcomer.averager.paused(), in_a_stream_of_its_own():
        for step in range(4):
            veteran.step(batch(step))
        double_late(*veteran.model.parameters())
        start(newcomer.optimizer.sync).result()
        getattr(torch, hardware.device).synchronize()
    assert_same(newcomer.shared, veteran.shared)


@like_mps
@each_kind_of_codec
def test_averaging_touches_mps_from_the_calling_thread_only(any_swarm, mps, compression):
    assert_averages_as_on_the_host(any_swarm, compression)


@like_mps
@each_kind_of_codec
@each_wrapper(local_steps=1)
def test_a_trainer_on_mps_takes_a_snapshot_and_trains_with_one_on_a_cpu(swarm, mps, received, kind, compression):
    with on_the_host():
        other = alone(swarm, inner=adamw, kind=kind, compression=compression)
        train([other], 2)
        other.backward(batch(4))
    mac = alone(swarm, mlp(seed=1), adamw, kind=kind, compression=compression)
    mac.optimizer.sync()
    mac.backward(batch(5))
    stepping = start(other.optimizer.step)
    mac.optimizer.step()
    stepping.result()

    assert (received, mac.optimizer.last_result.trainers) == (["snapshot"], (other.name, mac.name))
    assert_same(mac.shared, other.shared)


@like_mps
def test_a_donor_on_mps_sends_a_snapshot_between_its_local_steps(swarm, mps):
    mac = alone(swarm, normed(), adamw, target_batch_size=10**6)
    mac.step(batch(0))
    with on_the_host():
        newcomer = alone(swarm, normed(seed=1), adamw, target_batch_size=10**6)
    syncing = start(newcomer.optimizer.sync)
    wait_until(lambda: mac.step(batch(1)) or syncing.done(), "the snapshot has arrived")

    syncing.result()
    assert_same(newcomer.shared, mac.shared)


@like_mps
def test_a_donor_on_mps_sends_a_snapshot_while_it_waits_for_the_asker(swarm, mps):
    senior, junior = swarm.trainers(2)
    mac = Learner(senior, normed(), adamw)
    mac.optimizer.sync()
    with on_the_host():
        newcomer = Learner(junior, normed(seed=1), adamw)
        newcomer.backward(batch(0))
    joining = start(lambda: wait_until_offered(junior) or newcomer.optimizer.step())
    mac.step(batch(1))

    joining.result()
    assert_same(newcomer.shared, mac.shared)


@like_mps
def test_an_idle_donor_on_mps_says_why_it_cannot_send_and_the_asker_tries_again(swarm, mps, caplog):
    mac = alone(swarm)
    mac.step(batch(0))
    with on_the_host():
        newcomer = alone(swarm, mlp(seed=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(donor, "_ERRAND_SECONDS", 0)
        syncing = start(newcomer.optimizer.sync)
        wait_until(lambda: "only in step() or sync()" in caplog.text and "Trying again" in caplog.text)
    wait_until(lambda: mac.optimizer.sync() or syncing.done(), "the snapshot has arrived")

    syncing.result()
    assert_same(newcomer.shared, mac.shared)
