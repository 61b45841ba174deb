"""Optimizers with modes, and lists of optimizers, give under each framework what they give in a plain loop."""

import pytest
import torch
from lightning import pytorch as lightning
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.optim.lr_scheduler import ExponentialLR
from transformers import TrainingArguments

from averager_client import Averager, SwarmOptimizer
from averager_client.huggingface import SwarmTrainer
from averager_client.lightning import SwarmSteps
from tests.conformance.homemade import ScheduleFree

POINT = torch.tensor([1.5])
STEPS = 4

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",  # advice that depends on the machine
    "ignore:.*LeafSpec.* is deprecated:FutureWarning",  # Lightning's own use of torch
    "ignore:Checkpoint directory .* is not empty",
)


class Line(lightning.LightningModule):
    """Lightning leaves the optimizer's modes to the module, and Hugging Face's Trainer sets them itself."""

    def __init__(self, averager=None):
        super().__init__()
        self.slope, self.offset = torch.nn.Parameter(torch.zeros(1)), torch.nn.Parameter(torch.zeros(1))
        self.averager, self.scored = averager, []

    def forward(self, x, labels=None):
        if not self.training:
            self.scored.append(self.slope.item() + self.offset.item())
        return {"loss": (self.slope * x + self.offset - x).square().mean()}

    def inner(self):
        optimizers = [ScheduleFree([self.slope]), torch.optim.SGD([self.offset], lr=0.1, momentum=0.5)]
        return optimizers, [ExponentialLR(optimizers[0], 0.9), ExponentialLR(optimizers[1], 0.5)]

    def configure_optimizers(self):
        inner, schedulers = self.inner()
        return SwarmOptimizer(self, inner, self.averager, batch_size=1, target_batch_size=2, scheduler=schedulers)

    def training_step(self, x):
        return self(x)["loss"]

    def validation_step(self, x):
        self(x)

    def on_train_batch_start(self, *_):
        self.optimizers().train()

    def on_validation_start(self):
        self.optimizers().eval()


def plain_loop():
    """Like the two below, it returns the weights that it scored after every other step."""
    model = Line()
    optimizers, schedulers = model.inner()
    for step in range(1, STEPS + 1):
        optimizers[0].train()
        model.train().zero_grad()
        model(POINT)["loss"].backward()
        for stepped in (*optimizers, *schedulers):
            stepped.step()
        if step % 2 == 0:
            optimizers[0].eval()
            model.eval()(POINT)
    return model.scored


def under_hugging_face(averager, directory, *, resume):
    model, data = Line(averager), [{"x": POINT, "labels": 0}]
    arguments = TrainingArguments(
        directory, use_cpu=True, max_steps=STEPS, max_grad_norm=0, eval_strategy="steps", eval_steps=2, save_steps=2
    )
    trainer = SwarmTrainer(
        model, arguments, optimizer=model.configure_optimizers(), train_dataset=data, eval_dataset=data
    )
    trainer.train(str(directory / "checkpoint-2") if resume else None)
    return model.scored


def under_lightning(averager, directory, *, resume):
    model, checkpoints = Line(averager), ModelCheckpoint(directory / "saved", "{step}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        num_sanity_val_steps=0,
        logger=CSVLogger(directory),
        callbacks=[SwarmSteps(), checkpoints, LearningRateMonitor()],
    )
    two_steps, one_batch = (torch.utils.data.DataLoader([POINT] * count) for count in (4, 1))
    trainer.fit(model, two_steps, one_batch, ckpt_path=directory / "saved/step=2.ckpt" if resume else None)
    return model.scored


@pytest.mark.parametrize("train", [under_hugging_face, under_lightning])
def test_it_scores_the_weights_of_eval_mode_also_after_a_restart(averager, tmp_path, train):
    expected = plain_loop()
    assert train(averager, tmp_path, resume=False) == pytest.approx(expected)
    with Averager(min_trainers=1) as again:
        assert train(again, tmp_path, resume=True) == pytest.approx(expected[1:])
