"""The adapters under `torchrun`, and with `offload=True`."""

import functools
import os
import subprocess
import sys

import pytest
import torch
from transformers import TrainingArguments

from averager_client import Averager, DiLoCo, SwarmOptimizer
from averager_client.huggingface import SwarmTrainer
from tests.examples.line import POINTS, Line, diloco, gathering
from tests.examples.test_examples import EXAMPLES, TORCHRUN
from tests.examples.test_lightning import fit, pytestmark  # noqa: F401


@pytest.mark.timeout(600)
@pytest.mark.parametrize("framework", ["with_hugging_face", "with_lightning"])
def test_two_ranks_train_and_resume_as_one_process_would_on_their_batches(averager, tmp_path, framework):
    command = [sys.executable, *TORCHRUN.split(), "-m", "tests.examples.ranks", framework, tmp_path]
    subprocess.run(command, cwd=EXAMPLES.parent, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)

    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    for wrap in gathering, diloco:
        optimizer = wrap(model := Line(), averager)
        for one, other in zip(first[wrap.__name__], second[wrap.__name__], strict=True):
            for pair in zip(one["seen"], other["seen"], strict=True):
                optimizer.zero_grad()
                model(torch.tensor(pair))["loss"].backward()
                optimizer.step(batch_size=2)
            assert one["slope"] == other["slope"] == pytest.approx(model.slope.item(), abs=1e-5)
            assert one["step"] == other["step"] == optimizer.swarm_step
            assert not set(one["seen"]) & set(other["seen"])
        assert optimizer.swarm_step == 4
    assert first["gathering"][0]["seen"][:4] != first["diloco"][0]["seen"][:4]  # as two machines' orders would differ


def narrow(kind, averager, offload, model):
    inner = torch.optim.AdamW(model.bfloat16().parameters(), lr=0.1)
    return kind(model, inner, averager, batch_size=1, offload=offload)


def train_with_hugging_face(wrap, folder):
    arguments = TrainingArguments(folder, use_cpu=True, max_steps=4, per_device_train_batch_size=4, save_steps=2)
    optimizer = wrap(model := Line())
    trainer = SwarmTrainer(model, arguments, optimizer=optimizer, train_dataset=[{"x": x} for x in POINTS])
    trainer.train()
    assert not trainer.optimizer.device_placement  # else Accelerate would have put a whole checkpoint on the device
    return model.slope.item()


def train_with_lightning(wrap, folder):
    return fit(wrap, folder)[1].line.slope.item()


@pytest.mark.parametrize("kind", [SwarmOptimizer, functools.partial(DiLoCo, local_steps=1)], ids=["swarm", "diloco"])
@pytest.mark.parametrize("train", [train_with_hugging_face, train_with_lightning])
def test_offload_changes_the_result_only_by_rounding(tmp_path, train, kind):
    slopes = []
    for offload in False, True:
        with Averager(min_trainers=1) as averager:
            slopes.append(train(functools.partial(narrow, kind, averager, offload), tmp_path / str(offload)))
    assert slopes[1] == pytest.approx(slopes[0], rel=0.02)
    assert slopes[0] > 0.3
