"""One trainer: an ordinary training loop, with its optimizer wrapped in a `SwarmOptimizer`."""

import hashlib
import threading
from collections.abc import Callable
from typing import NoReturn

import torch

from averager_client import Averager, SwarmOptimizer
from averager_client.demo._messages import RUN, CaughtUp, Finished, Listening, Report, Stepped, TrainerJob
from averager_client.demo._model import Transformer, held_out_loss, make_optimizer, random_batches

PATIENCE_SECONDS = 60  # on a busy machine too, only a dead trainer is left behind


def train(job: TrainerJob, report: Callable[[Report], None]) -> NoReturn:
    """Train up to the job's last step, then stay in the swarm until the process is ended."""
    torch.manual_seed(job.role.weights_seed)
    model = Transformer()
    loss_before = held_out_loss(model, job.text.held_out)
    model.to(job.role.dtype)

    with Averager(
        RUN,
        name=job.role.name,
        compression=job.role.codec,
        join=job.join,
        patience=PATIENCE_SECONDS,
        timeout=2 * PATIENCE_SECONDS,
    ) as averager:
        assert averager.address
        report(Listening(averager.address))

        inner, schedule = make_optimizer(model, job.steps)
        optimizer = SwarmOptimizer(model, inner, averager, batch_size=job.role.batch_size, scheduler=schedule)
        optimizer.sync()  # step() would catch up too, but would not say to where
        report(CaughtUp(optimizer.swarm_step, _digest(_float32_weights(optimizer))))

        batches = random_batches(job.text.training, job.role.batch_size, averager.seed)
        meter = _Meter(model, optimizer, averager)
        while optimizer.swarm_step < job.last_step:
            optimizer.zero_grad()
            loss = model(next(batches))
            loss.backward()
            optimizer.step()
            report(meter.after_step(loss.item()))

        weights = _float32_weights(optimizer)
        loss_after = held_out_loss(_model_with(weights), job.text.held_out)
        report(Finished(loss_before, loss_after, _digest(weights), _leader(averager)))
        while True:
            threading.Event().wait()


class _Meter:
    """Keeps the totals that go with each step's report."""

    def __init__(self, model: torch.nn.Module, optimizer: SwarmOptimizer, averager: Averager) -> None:
        self._optimizer, self._averager = optimizer, averager
        self._gradient_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
        self._bytes_sent = self._fp32_bytes = 0
        self._trainers: tuple[str, ...] = ()
        self._leader: str | None = None

    def after_step(self, loss: float) -> Stepped:
        result = self._optimizer.last_result
        assert result
        # However shares fall, a value reaches its reducer from n − 1 peers, and its mean goes back to them.
        n = len(result.trainers)
        self._fp32_bytes += 2 * (n - 1) * self._gradient_bytes // n
        self._bytes_sent += result.bytes_sent
        if result.trainers != self._trainers:  # asking costs a round trip
            self._trainers, self._leader = result.trainers, _leader(self._averager)
        return Stepped(self._optimizer.swarm_step, loss, self._bytes_sent, self._fp32_bytes, self._leader)


def _leader(averager: Averager) -> str | None:
    """The name of the trainer whose peer leads the swarm."""
    status = averager.status()
    names = {trainer["peer"]: trainer["name"] for run in status["runs"].values() for trainer in run["trainers"]}
    return names.get(status["leader"])


def _float32_weights(optimizer: SwarmOptimizer) -> dict[str, torch.Tensor]:
    """A bf16 model holds the run's weights rounded, so these come from the optimizer."""
    weights: dict[str, torch.Tensor] = optimizer.state_dict()["shared"]["weights"]
    return weights


def _model_with(weights: dict[str, torch.Tensor]) -> Transformer:
    model = Transformer()
    model.load_state_dict(weights)
    return model


def _digest(weights: dict[str, torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(weights[name].numpy().tobytes() for name in sorted(weights))).hexdigest()
