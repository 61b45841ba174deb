"""A script for `torchrun`: trains under a framework, resumes from its checkpoint, and saves what each rank saw."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

from averager_client import Averager
from tests.examples.line import Line, diloco, gathering

POINTS = [torch.tensor([1 + index / 64]) for index in range(64)]


class Watched(Line):
    def forward(self, x):
        self.seen = [*getattr(self, "seen", ()), *x.flatten().tolist()]
        return super().forward(x)


def with_hugging_face(wrap, folder, steps, resumes):
    from transformers import TrainingArguments

    from averager_client.huggingface import SwarmTrainer

    options = {"max_steps": steps, "save_steps": 2, "per_device_train_batch_size": 1, "max_grad_norm": 0}
    arguments = TrainingArguments(folder, use_cpu=True, **options)
    with Averager(min_trainers=1, process_group=dist.group.WORLD) as averager:
        optimizer = wrap(model := Watched(), averager)
        trainer = SwarmTrainer(model, arguments, optimizer=optimizer, train_dataset=[{"x": x} for x in POINTS])
        trainer.train(resume_from_checkpoint=resumes)
    return model, optimizer


def with_lightning(wrap, folder, steps, resumes):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from averager_client.lightning import SwarmSteps

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.line = Watched()

        def training_step(self, x):
            return self.line(x)["loss"]

        def configure_optimizers(self):
            self.averager = Averager(min_trainers=1, process_group=dist.group.WORLD)
            return wrap(self, self.averager)

    callbacks = [SwarmSteps(), ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)]
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=steps, logger=False, callbacks=callbacks)
    loader = torch.utils.data.DataLoader(POINTS, shuffle=True)
    trainer.fit(module := Module(), loader, ckpt_path=folder / "step=2.ckpt" if resumes else None)
    module.averager.close()
    return module.line, trainer.optimizers[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("framework")
    parser.add_argument("folder", type=Path)
    options, stories = parser.parse_args(), {}
    for wrap in gathering, diloco:
        for steps, resumes in (2, False), (4, True):
            model, optimizer = globals()[options.framework](wrap, options.folder / wrap.__name__, steps, resumes)
            story = {"seen": model.seen, "slope": model.slope.item(), "step": optimizer.swarm_step}
            stories.setdefault(wrap.__name__, []).append(story)
    torch.save(stories, options.folder / f"rank-{dist.get_rank()}.pt")
