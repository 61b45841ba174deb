import csv
import functools
import itertools

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from averager_client import Averager, ConfigError, SwarmSampler
from averager_client.lightning import SwarmSteps
from tests.examples.line import BATCHES_A_STEP, POINTS, UNEVEN_POINTS, Line, diloco, gathering, plain_gathering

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


def fit(configure, directory, points=POINTS, *, max_steps=4, resume=None, loader=None, **options):
    module = Module(configure)
    checkpoints = ModelCheckpoint(directory / "saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = Trainer(
        accelerator="cpu",
        max_steps=max_steps,
        logger=CSVLogger(directory, name="logs"),
        log_every_n_steps=2,
        callbacks=[checkpoints, SwarmSteps()],
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(points, **loader or {}), ckpt_path=resume)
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


def test_a_stream_is_read_on_past_max_steps_batches(averager, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.tensor([float(x)]) for x in range(1000))

    def standing_still(module):
        optimizer = plain_gathering(module, averager)
        optimizer.param_groups[0]["lr"] = 0.0
        return optimizer

    _, module = fit(standing_still, tmp_path, Stream())
    assert module.line.losses == [x**2 for x in range(4 * BATCHES_A_STEP)]


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
@pytest.mark.parametrize("wrap", [gathering, diloco])
def test_a_resumed_run_ends_where_the_whole_run_did(averager, tmp_path, wrap):
    _, whole = fit(lambda module: wrap(module, averager), tmp_path / "whole", POINTS[:3])
    with Averager(min_trainers=1) as again:
        checkpoint = tmp_path / "whole/saved/step=2.ckpt"
        trainer, resumed = fit(lambda module: wrap(module, again), tmp_path, POINTS[:3], resume=checkpoint)

    assert (trainer.global_step, resumed.line.losses) == (4, whole.line.losses[2 * BATCHES_A_STEP :])
    assert resumed.line.slope.equal(whole.line.slope)


def test_the_mean_gradient_is_clipped_and_not_each_batch(averager, tmp_path):
    configure = functools.partial(plain_gathering, averager=averager)
    trainer, module = fit(configure, tmp_path, UNEVEN_POINTS, max_steps=1, gradient_clip_val=0.5)
    assert (module.line.slope.item(), trainer.gradient_clip_val) == (pytest.approx(0.5), 0.5)


def test_clipping_each_batch_by_value_is_refused(averager, tmp_path):
    with pytest.raises(ConfigError, match="gradient_clip_algorithm"):
        fit(lambda module: gathering(module, averager), tmp_path, gradient_clip_val=1, gradient_clip_algorithm="value")


def test_a_plain_optimizer_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="one SwarmOptimizer or DiLoCo"):
        fit(lambda module: torch.optim.SGD(module.parameters()), tmp_path)


def test_a_scheduler_that_lightning_would_step_is_refused(averager, tmp_path):
    def configure(module):
        optimizer = gathering(module, averager)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    with pytest.raises(ConfigError, match="as scheduler="):
        fit(configure, tmp_path)


def test_it_goes_on_from_a_checkpoint_dir(averager, tmp_path):
    def configure(module):
        return gathering(module, averager, checkpoint_dir=tmp_path / "own")

    fit(configure, tmp_path / "first", max_steps=2)
    trainer, module = fit(configure, tmp_path / "second")

    assert (trainer.global_step, len(module.line.losses)) == (4, 2 * BATCHES_A_STEP)


@pytest.mark.parametrize("is_explicit", [False, True], ids=["shuffle", "sampler"])
def test_a_shuffled_loader_shares_out_its_data_with_the_run(averager, tmp_path, is_explicit):
    points, seen = [torch.tensor([float(number)]) for number in range(40)], []
    drawn_elsewhere = list(itertools.islice(SwarmSampler(40, averager), 24))
    loader = {"sampler": SwarmSampler(40, averager)} if is_explicit else {"shuffle": True}

    def configure(module):
        module.line.register_forward_pre_hook(lambda _, inputs: seen.append(int(inputs[0])))
        return gathering(module, averager)

    fit(configure, tmp_path, points, loader=loader)

    assert len({*seen, *drawn_elsewhere}) == 4 * BATCHES_A_STEP + 24


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_starts_before_the_optimizer_exists_has_a_whole_first_epoch(averager, tmp_path, workers):
    def configure(module):
        assert module.trainer.estimated_stepping_batches == len(POINTS)
        return gathering(module, averager)

    _, module = fit(configure, tmp_path, max_steps=-1, max_epochs=1, loader={"shuffle": True, "num_workers": workers})

    assert len(module.line.losses) == len(POINTS)
