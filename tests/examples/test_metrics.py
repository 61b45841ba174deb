"""Both adapters log their loss to the run."""

import statistics

import pytest
from transformers import TrainingArguments

from averager_client.huggingface import SwarmTrainer
from tests.examples.line import BATCHES_A_STEP, POINTS, Line, diloco, gathering
from tests.examples.test_lightning import fit, pytestmark  # noqa: F401


def with_hugging_face(wrap, folder, accumulated):
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulated}
    arguments = TrainingArguments(folder, use_cpu=True, max_steps=4, **options)
    optimizer = wrap(model := Line())
    SwarmTrainer(model, arguments, optimizer=optimizer, train_dataset=[{"x": x} for x in POINTS]).train()
    return model, optimizer


def with_lightning(wrap, folder, accumulated):
    trainer, module = fit(wrap, folder, accumulate_grad_batches=accumulated)
    return module.line, trainer.optimizers[0]


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("wrap", [gathering, diloco])
@pytest.mark.parametrize("train", [with_hugging_face, with_lightning])
def test_the_runs_loss_is_the_mean_of_the_last_steps_batches(averager, tmp_path, train, wrap, accumulated):
    model, optimizer = train(lambda model: wrap(model, averager), tmp_path, accumulated)

    expected = statistics.fmean(model.losses[-BATCHES_A_STEP * accumulated :])
    assert optimizer.metrics == {"loss": pytest.approx(expected)}
