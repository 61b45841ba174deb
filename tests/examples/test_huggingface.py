import functools
from statistics import fmean

import pytest
import torch
from transformers import TrainerCallback, TrainingArguments

from averager_client import ConfigError
from averager_client.huggingface import SwarmTrainer
from tests.examples.line import BATCHES_A_STEP, POINTS, UNEVEN_POINTS, Line, diloco, gathering, plain_gathering


class Saves(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_save(self, args, state, control, **_):
        self.steps.append(state.global_step)


@pytest.fixture
def make_trainer(averager, tmp_path):
    def make(wrap=gathering, dataset=POINTS, **options):
        model = Line()
        options = {"max_steps": 4, "logging_steps": 2, "save_steps": 2, "per_device_train_batch_size": 1} | options
        arguments = TrainingArguments(tmp_path, use_cpu=True, **options)
        return SwarmTrainer(
            model, arguments, optimizer=wrap(model, averager), train_dataset=[{"x": x} for x in dataset]
        )

    return make


def logged(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


@pytest.mark.parametrize("wrap", [gathering, diloco])
@pytest.mark.parametrize("accumulated", [1, 2])
def test_it_ends_logs_and_saves_by_swarm_steps(make_trainer, wrap, accumulated):
    trainer, saves = make_trainer(wrap, gradient_accumulation_steps=accumulated), Saves()
    trainer.add_callback(saves)

    output = trainer.train()

    losses, half = trainer.model.losses, 2 * BATCHES_A_STEP * accumulated
    assert (output.global_step, len(losses), saves.steps) == (4, 2 * half, [2, 4])
    assert logged(trainer, "loss") == pytest.approx({2: fmean(losses[:half]), 4: fmean(losses[half:])})
    assert output.training_loss == output.metrics["train_loss"] == pytest.approx(fmean(losses))


def test_it_goes_on_from_a_checkpoint_dir(make_trainer, tmp_path):
    wrap = functools.partial(gathering, checkpoint_dir=tmp_path / "own")
    make_trainer(wrap, max_steps=2).train()

    trainer = make_trainer(wrap, logging_steps=1)  # the newer optimizer closes the older one's folder
    trainer.train()

    assert logged(trainer, "learning_rate")[4] == pytest.approx(0.0125)
    assert (trainer.state.global_step, len(trainer.model.losses)) == (4, 2 * BATCHES_A_STEP)


def test_the_schedule_follows_swarm_steps(make_trainer):
    trainer = make_trainer(logging_steps=1)
    trainer.train()
    assert logged(trainer, "learning_rate") == pytest.approx({1: 0.1, 2: 0.05, 3: 0.025, 4: 0.0125})


@pytest.mark.parametrize(("own_limit", "slope"), [(None, 1.0), (2.0, 2.0)])
def test_the_mean_gradient_is_clipped_and_not_each_batch(make_trainer, own_limit, slope):
    def wrap(model, averager):
        return plain_gathering(model, averager, max_grad_norm=own_limit)

    trainer = make_trainer(wrap, UNEVEN_POINTS, max_steps=1)
    trainer.train()
    assert trainer.model.slope.item() == pytest.approx(slope)


def test_under_diloco_each_local_batch_is_clipped(make_trainer):
    trainer = make_trainer(diloco, [torch.tensor([10.0])], max_steps=1, max_grad_norm=0.5)
    trainer.train()
    assert trainer.model.slope.item() == pytest.approx(0.7 * 1.9 * BATCHES_A_STEP * 0.1 * 0.5)


def test_a_run_in_epochs_is_refused(make_trainer):
    with pytest.raises(ConfigError, match="Set max_steps"):
        make_trainer(max_steps=-1)


def test_a_plain_optimizer_is_refused(make_trainer):
    with pytest.raises(ConfigError, match="found SGD"):
        make_trainer(lambda model, averager: torch.optim.SGD(model.parameters()))
