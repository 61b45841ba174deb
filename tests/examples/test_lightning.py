import csv

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from averager_client import ConfigError
from averager_client.lightning import SwarmSteps
from tests.examples.line import BATCHES_A_STEP, POINTS, Line, diloco, gathering

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",  # advice that depends on the machine
    "ignore:.*LeafSpec.* is deprecated:FutureWarning",  # Lightning's own use of torch
)


class Module(LightningModule):
    def __init__(self, configure):
        super().__init__()
        self.line = Line()
        self.configure = configure

    def training_step(self, x):
        loss = self.line(x)["loss"]
        self.log("batches", float(len(self.line.losses)))
        return loss

    def configure_optimizers(self):
        return self.configure(self)


def fit(configure, directory, **options):
    module = Module(configure)
    checkpoints = ModelCheckpoint(directory / "saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = Trainer(
        accelerator="cpu",
        max_steps=4,
        logger=CSVLogger(directory, name="logs"),
        log_every_n_steps=2,
        callbacks=[checkpoints, SwarmSteps()],
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(POINTS))
    return trainer, module


@pytest.mark.parametrize("wrap", [gathering, diloco])
@pytest.mark.parametrize("accumulated", [1, 2])
def test_it_ends_logs_and_saves_by_swarm_steps(averager, tmp_path, wrap, accumulated):
    trainer, module = fit(lambda module: wrap(module, averager), tmp_path, accumulate_grad_batches=accumulated)

    half = 2 * BATCHES_A_STEP * accumulated
    assert (trainer.global_step, len(module.line.losses), trainer.log_every_n_steps) == (4, 2 * half, 2)
    assert sorted(path.name for path in tmp_path.glob("saved/*")) == ["step=2.ckpt", "step=4.ckpt"]
    rows = csv.DictReader((tmp_path / "logs/version_0/metrics.csv").read_text().splitlines())
    assert [(int(row["step"]), float(row["batches"])) for row in rows] == [(1, half), (3, 2 * half)]


def test_a_plain_optimizer_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="one SwarmOptimizer or DiLoCo"):
        fit(lambda module: torch.optim.SGD(module.parameters()), tmp_path)


def test_a_scheduler_that_lightning_would_step_is_refused(averager, tmp_path):
    def configure(module):
        optimizer = gathering(module, averager)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    with pytest.raises(ConfigError, match="as scheduler="):
        fit(configure, tmp_path)
