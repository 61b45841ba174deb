"""A LightningModule that learns to tell a disc from its surroundings. In two terminals:

python examples/lightning_module.py --output runs/a --listen 127.0.0.1:7700
python examples/lightning_module.py --output runs/b --join 127.0.0.1:7700
"""

import argparse
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from averager_client import Averager, SwarmOptimizer
from averager_client.lightning import SwarmSteps

BATCH_SIZE = 32


class Classifier(LightningModule):
    def __init__(self, averager: Averager, target_batch_size: int | None) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))
        self.averager = averager
        self.target_batch_size = target_batch_size

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, labels = batch
        loss = nn.functional.cross_entropy(self.layers(points), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> SwarmOptimizer:
        inner = torch.optim.AdamW(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(inner, T_max=self.trainer.max_steps)
        return SwarmOptimizer(
            self,
            inner,
            self.averager,
            batch_size=BATCH_SIZE,
            target_batch_size=self.target_batch_size,
            scheduler=scheduler,
        )

    def train_dataloader(self) -> DataLoader:
        points = torch.randn(4096, 2, generator=torch.Generator().manual_seed(0))
        dataset = TensorDataset(points, (points.norm(dim=1) < 1.2).long())
        return DataLoader(dataset, BATCH_SIZE, shuffle=True)  # SwarmSteps shares it out among the trainers


def train(averager: Averager, options: argparse.Namespace) -> None:
    checkpoints = ModelCheckpoint(options.output / "saved", "{step}", every_n_train_steps=options.every, save_top_k=-1)
    trainer = Trainer(
        max_steps=options.steps,
        devices=1,
        logger=CSVLogger(options.output),
        log_every_n_steps=options.every,
        callbacks=[SwarmSteps(), checkpoints],
    )
    trainer.fit(Classifier(averager, options.target_batch_size), ckpt_path=options.resume)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--listen", help="HOST:PORT for others to join")
    parser.add_argument("--join", default=(), help="HOST:PORT of any peer of the swarm")
    parser.add_argument("--output", type=Path, required=True, help="this trainer's own directory")
    parser.add_argument("--resume", type=Path, help="a checkpoint")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--every", type=int, default=50, help="log and save at these steps")
    parser.add_argument("--target-batch-size", type=int)
    options = parser.parse_args()
    with Averager("lightning", listen=options.listen, join=options.join, compression="fp16") as averager:
        train(averager, options)


if __name__ == "__main__":
    main()
