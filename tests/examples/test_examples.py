"""Each example, as two processes: two steps from scratch, then a restart that gathers several batches a step."""

import contextlib
import csv
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from averager_client import Averager

EXAMPLES = Path(__file__).parents[2] / "examples"
BATCHES_A_STEP = 5  # after the restart
_ON_LOOPBACK = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
TORCHRUN = f"-m torch.distributed.run --nproc-per-node=2 {_ON_LOOPBACK}"

pytestmark = pytest.mark.timeout(1200)


def run_together(script, directories, options_of):
    run_commands({d: [EXAMPLES / script, "--output", d, *options_of(d)] for d in directories})


def run_commands(arguments_by_directory):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        meeting_point = stack.enter_context(Averager("meeting-point"))
        trainers = []
        for directory, arguments in arguments_by_directory.items():
            directory.mkdir(exist_ok=True)
            log = stack.enter_context((directory / "log").open("a"))
            command = [sys.executable, *map(str, arguments), "--join", meeting_point.address]
            trainers.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log)))
            stack.callback(trainers[-1].terminate)  # which torchrun passes on
        assert all_succeed(trainers), "\n".join((d / "log").read_text() for d in arguments_by_directory)


def all_succeed(processes):
    """Returns at the first failure, since the partner of a crashed trainer would wait for ever."""
    pool = ThreadPoolExecutor()
    exits = [pool.submit(process.wait) for process in processes]
    pool.shutdown(wait=False)
    return all(done.result() == 0 for done in as_completed(exits))


def train_and_resume(script, root, *, checkpoint, batch_size, options=()):
    directories = [root / "a", root / "b"]
    common = ["--every", 2, *options]
    later = [*common, "--steps", 4, "--target-batch-size", BATCHES_A_STEP * batch_size]
    run_together(script, directories, lambda directory: [*common, "--steps", 2])
    run_together(script, directories, lambda directory: [*later, "--resume", directory / checkpoint])
    return directories


def check_histories(at_two, at_four, batch_size):
    """Takes each trainer's saved optimizer."""
    for states in (at_two, at_four):
        first, second = (state["shared"] for state in states)
        assert first["history"] == second["history"]
    before, after = at_two[0]["shared"]["history"], at_four[0]["shared"]["history"]
    assert (before["step"], after["step"]) == (2, 4)
    assert after["samples"] - before["samples"] >= 2 * BATCHES_A_STEP * batch_size


def check_weights(at_two, at_four):
    torch.testing.assert_close(*at_two, rtol=0, atol=0)
    torch.testing.assert_close(*at_four, rtol=0, atol=0)
    assert not any(torch.equal(weight, at_four[0][name]) for name, weight in at_two[0].items())


def names(directory, pattern):
    return sorted(path.name for path in directory.glob(pattern))


def test_plain_loop(tmp_path):
    directories = train_and_resume("plain_loop.py", tmp_path, checkpoint="step-2.pt", batch_size=32)

    for directory in directories:
        assert names(directory, "*.pt") == ["step-2.pt", "step-4.pt"]
        assert re.findall(r"^step (\d+)", (directory / "log").read_text(), re.MULTILINE) == ["2", "4"]
    saved = [[torch.load(d / f"step-{step}.pt", weights_only=True) for d in directories] for step in (2, 4)]
    check_histories(*saved, batch_size=32)
    check_weights(*([state["shared"]["weights"] for state in states] for states in saved))


@pytest.mark.parametrize("options", [[], ["--shard"]], ids=["ddp", "fsdp"])
def test_two_gpus(tmp_path, options):
    two = [*TORCHRUN.split(), EXAMPLES / "two_gpus.py", "--steps", 4, *options]
    one = [EXAMPLES / "plain_loop.py", "--output", tmp_path / "one", "--steps", 4, "--every", 4]

    run_commands({tmp_path / "two": two, tmp_path / "one": one})

    history = torch.load(tmp_path / "one/step-4.pt", weights_only=True)["shared"]["history"]
    assert f"step 4, {history['samples']} samples" in (tmp_path / "two/log").read_text()
    assert history["samples"] > 3 * 96  # the first step lacks the batch of whichever trainer had to catch up


def test_lightning(tmp_path):
    directories = train_and_resume("lightning_module.py", tmp_path, checkpoint="saved/step=2.ckpt", batch_size=32)

    for directory in directories:
        assert names(directory, "saved/*") == ["step=2.ckpt", "step=4.ckpt"]
        logs = [csv.DictReader(path.read_text().splitlines()) for path in sorted(directory.rglob("metrics.csv"))]
        assert [row["step"] for log in logs for row in log] == ["1", "3"]  # Lightning's loggers count from 0
    saved = [[torch.load(d / f"saved/step={step}.ckpt", weights_only=True) for d in directories] for step in (2, 4)]
    check_histories(*([state["optimizer_states"][0] for state in states] for states in saved), batch_size=32)
    check_weights(*([state["state_dict"] for state in states] for states in saved))


def test_lora_under_hugging_face_trainer(tmp_path):
    tiny = ["--batch-size", 1, "--context", 4]  # bf16 is very slow on many CPUs
    directories = train_and_resume(
        "huggingface_lora.py", tmp_path, checkpoint="checkpoint-2", batch_size=1, options=tiny
    )

    for directory in directories:
        assert names(directory, "checkpoint-*") == ["checkpoint-2", "checkpoint-4"]
        history = json.loads((directory / "checkpoint-4/trainer_state.json").read_text())["log_history"]
        assert [entry["step"] for entry in history] == [2, 4]
    saved = [[directory / f"checkpoint-{step}" for directory in directories] for step in (2, 4)]
    optimizers = [[torch.load(path / "optimizer.pt", weights_only=True) for path in paths] for paths in saved]
    check_histories(*optimizers, batch_size=1)
    check_weights(*([load_file(path / "adapter_model.safetensors") for path in paths] for paths in saved))
    assert all("lora_" in name for name in optimizers[1][0]["shared"]["weights"])
