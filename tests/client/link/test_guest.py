"""Averager lives in somebody else's process, and must leave it as it found it."""

import asyncio
import gc
import random
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.client.rounds.gradients import gradients
from tests.support import (
    DEADLINE_SECONDS,
    average_together,
    filled,
    start,
    wait_until,
    wait_until_offered,
    wait_until_told,
)

CODECS = ["fp32", "int8", "powersgd:2"]


@contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def global_state():
    return {
        "torch's generator": torch.get_rng_state().tolist(),
        "NumPy's generator": np.random.get_state()[1].tolist(),
        "Python's generator": random.getstate(),
        "threads": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "matmul": torch.get_float32_matmul_precision(),
        "signals": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "loops": type(asyncio.get_event_loop_policy()),
    }


def test_no_global_state_changes(any_swarm):
    before = global_state()
    with any_swarm.trainer(min_trainers=1, compression="powersgd:2+fp16") as trainer:
        trainer.average(gradients(seed=0))
        trainer.average_async(gradients(seed=1)).result()
        assert global_state() == before


@pytest.mark.parametrize("codec", CODECS)
def test_the_callers_torch_modes_do_not_change_the_mean(any_swarm, codec):
    trainer = any_swarm.trainer(min_trainers=1, compression=codec)
    modes = {
        "plain": nullcontext(),
        "autocast": torch.autocast("cpu", torch.bfloat16),
        "inference": torch.inference_mode(),
        "float64": default_dtype(torch.float64),
        "bf16": default_dtype(torch.bfloat16),
        "meta": torch.device("meta"),
    }
    means = {name: [gradients(seed) for seed in range(3)] for name in modes}

    for name, mode in modes.items():
        with mode:
            trainer.average(means[name][0], key=name)
            trainer.average_async(means[name][1], key=name).result()
        trainer.average(means[name][2], key=name)

    torch.testing.assert_close(means, dict.fromkeys(modes, means["plain"]), rtol=0, atol=0)


def test_a_tensor_made_in_inference_mode_can_be_averaged_outside_it(solo):
    with torch.inference_mode():
        loss = torch.tensor(1 / 3, dtype=torch.float64)
    solo.average([loss])
    assert loss.item() == torch.tensor(1 / 3).item()


def test_a_parameter_stays_a_trainable_leaf(solo):
    parameter = torch.nn.Parameter(torch.ones(1024))
    solo.average([parameter])

    parameter.square().sum().backward()

    assert parameter.grad.unique().item() == 2


def test_a_tensors_memory_can_still_be_resized(solo):
    """Sharded training frees a tensor by resizing its storage, which `Tensor.numpy` forbids for good."""
    solo.average([tensor := torch.ones(1024)])
    assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize("codec", CODECS)
def test_no_tensor_is_kept_alive_after_its_round(any_swarm, codec):
    trainers, models = any_swarm.trainers(2, compression=codec), [gradients(seed=0), gradients(seed=1)]
    storages = [weakref.ref(tensor.untyped_storage()) for model in models for tensor in model.values()]
    gc.disable()  # a cycle would hold a model's worth of memory until the collector happened to run
    try:
        average_together(trainers, models)
        for model in models:
            model.clear()
        wait_until(lambda: all(storage() is None for storage in storages), "the tensors are freed")
    finally:
        gc.enable()


def test_ctrl_c_interrupts_a_wait_and_takes_the_contribution_back(any_swarm):
    trainers, abandoned, tensors = any_swarm.trainers(2), filled(100), filled(1, 3)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

    def press_ctrl_c():
        wait_until_offered(trainers[1])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    start(press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        trainers[0].average(abandoned)
    signal.signal(signal.SIGINT, before)
    average_together(trainers, tensors)

    assert [tensor[0] for tensor in abandoned + tensors] == [100, 2, 2]


@pytest.fixture
def _dead_proxy(monkeypatch, dead_address):
    for variable in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(variable, f"http://{dead_address}")
    for variable in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.usefixtures("_dead_proxy")
def test_a_proxy_in_the_environment_is_ignored(any_swarm):
    average_together(any_swarm.trainers(2), tensors := filled(1, 3))
    assert [tensor[0] for tensor in tensors] == [2, 2]


@pytest.mark.usefixtures("_dead_proxy")
def test_the_proxy_is_used_on_request(swarm, monkeypatch):
    server = swarm.server()
    monkeypatch.setenv("AVERAGER_USE_PROXY", "1")
    wait_until_told(swarm.trainer(peer=server.address, min_trainers=1), "cannot reach")


@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
def test_a_careless_script_with_forked_workers_runs_and_exits_quietly(loop):
    script = Path(__file__).with_name("careless_script.py")

    done = subprocess.run(
        [sys.executable, script, loop], capture_output=True, text=True, timeout=1.5 * DEADLINE_SECONDS
    )

    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["batches: 20", "means: {2.0}", "in a fork: PeerError"]
