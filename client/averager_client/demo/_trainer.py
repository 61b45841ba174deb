"""One trainer: an ordinary training loop, plus one call that averages its gradients."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from averager_client import Averager
from averager_client.demo._model import Transformer, held_out_loss, make_optimizer, random_batches
from averager_client.demo._text import Text

CODECS = ("fp16", "bf16", "int8")  # one trainer for each
BATCH_SIZE = 24


@dataclass(frozen=True)
class Job:
    codec: str
    text: Text
    steps: int
    join: tuple[str, ...] = ()


@dataclass(frozen=True)
class Listening:
    address: str


@dataclass(frozen=True)
class Stepped:
    codec: str
    step: int
    loss: float
    bytes_sent: int


@dataclass(frozen=True)
class Finished:
    codec: str
    loss_before: float
    loss_after: float
    bytes_sent: int
    values_averaged: int
    weights_digest: str


Report = Listening | Stepped | Finished


def train(job: Job, report: Callable[[Report], None]) -> None:
    torch.manual_seed(0)  # every replica starts from the same weights
    model = Transformer()
    optimizer, schedule = make_optimizer(model, job.steps)
    loss_before = held_out_loss(model, job.text.held_out)
    bytes_sent = 0

    with Averager(
        "demo",
        name=job.codec,
        compression=job.codec,
        join=job.join,
        min_trainers=len(CODECS),  # nobody misses a round, so the replicas stay equal
        timeout=60,
    ) as averager:
        if averager.address and not job.join:
            report(Listening(averager.address))
        batches = random_batches(job.text.training, BATCH_SIZE, averager.seed)

        for step in range(1, job.steps + 1):
            optimizer.zero_grad()
            loss = model(next(batches))
            loss.backward()
            result = averager.average([p.grad for p in model.parameters() if p.grad is not None])
            optimizer.step()
            schedule.step()

            bytes_sent += result.bytes_sent
            report(Stepped(job.codec, step, loss.item(), bytes_sent))

    loss_after = held_out_loss(model, job.text.held_out)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    digest = hashlib.sha256(weights.tobytes()).hexdigest()
    report(Finished(job.codec, loss_before, loss_after, bytes_sent, job.steps * weights.size, digest))
