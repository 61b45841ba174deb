"""DiLoCo (Douillard et al., 2023): many local steps, then one averaged change through outer Nesterov momentum."""

from collections.abc import Mapping
from time import monotonic
from typing import Any

import torch

from averager.compression.compressors.base import Named, Payload
from averager.compression.crossing import pieces
from averager.config.values import parse_count, parse_number
from averager.replica.documents import plain_copy
from averager.replica.replica import Replica, Tree
from averager.replica.steps import CommittedStep
from averager.replica.updates import DilocoReplica
from averager_client._optim.arguments import Folder, Optimizers, Schedulers
from averager_client._optim.base import SwarmWrapper
from averager_client._optim.stepper import Stepper
from averager_client._optim.work import Work
from averager_client._rounds.averager import Averager


class LocalSteps(Work):
    """The model moves away from the shared weights, and `pending` gets the difference when it is sent."""

    replica_type = DilocoReplica
    steps_locally = True
    local_steps: int
    batches = 0  # since the last outer step

    def add_batch(self, gradients: Named | None, samples: int) -> None:
        self.batches, inner = self.batches + 1, self.replica.inner
        if gradients is not None:
            inner.step(gradients)
            self.samples += samples
            self.used |= gradients.keys()
        inner.schedule.advance_to(min(inner.schedule.position + 1, (self.replica.history.step + 1) * self.local_steps))

    def contribution(self) -> Payload:
        weights = self.replica.weights
        if weights.has_masters:
            for name, weight in weights.values.items():
                torch.sub(self.replica.shared_weights[name], weight, out=self.pending[name])
        else:
            self._subtract_parameters()
        return super().contribution()

    def apply(self, step: CommittedStep, mean: Payload) -> bool:
        is_in_step = super().apply(step, mean)
        self.forget()
        return is_in_step

    def forget(self) -> None:
        super().forget()
        if self.replica.history.step:  # at the start, the count goes on even if the weights were replaced
            self.batches = 0
        self.replica.weights.assign(self.replica.shared_weights)
        self.replica.inner.schedule.advance_to(self.replica.history.step * self.local_steps)

    def save(self) -> Tree:
        return super().save() | {"batches": self.batches}

    def load(self, saved: Mapping[str, Any]) -> None:
        super().load(saved)
        self.batches = saved.get("batches", 0)

    def _copy_tensors(self) -> Named:
        weights = self.replica.weights
        if weights.placement.is_offloaded:
            return weights.placement.copies(weights.values)
        return {name: plain_copy(weight) for name, weight in weights.values.items()}

    def _load_tensors(self, tensors: Named) -> None:
        self.replica.weights.assign(tensors)

    def _subtract_parameters(self) -> None:
        """From the shared weights as the parameters have rounded them, since that error is nothing that was learnt."""
        weights = self.replica.weights
        for name, parameter in weights.parameters.items():
            for change, shared in pieces(self.pending[name], self.replica.shared_weights[name]):
                change.copy_(shared.to(parameter.dtype))
        for change, values in weights.placement.side_by_side(self.pending, weights.parameters):
            change.sub_(values)


class DiLoCo(SwarmWrapper[LocalSteps]):
    """For links too slow to talk at every step. When `step()` has finished an outer step, all replicas are equal.

    Args:
        model: The module whose parameters `inner` optimizes.
        inner: Takes the local steps. It may be a list of optimizers.
        averager: The run to train with. It serves one optimizer.
        batch_size: Samples in each batch. A trainer's change is weighted by its samples.
        local_steps: Calls of `step()` in each outer step.
        outer_lr: The outer learning rate.
        outer_momentum: The outer Nesterov momentum.
        scheduler: Built on `inner`, or a list of them. It is stepped after each local step.
        offload: Keeps the outer state in host memory, and lets `inner` work in the parameters' own dtype.
        checkpoint_dir: It resumes from this folder, and saves there in the background and when the Averager closes.
        when_alone: "raise" for `RunEnded` once the others have left, or "wait" until more arrive.
    """

    _work_type = LocalSteps

    def __init__(
        self,
        model: torch.nn.Module,
        inner: Optimizers,
        averager: Averager,
        *,
        batch_size: int,
        local_steps: int = 100,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        scheduler: Schedulers = None,
        offload: bool = False,
        checkpoint_dir: Folder = None,
        when_alone: str = "raise",
    ) -> None:
        self._local_steps = parse_count(local_steps, "local_steps")
        self._outer = {
            "lr": parse_number(outer_lr, "outer_lr", 0, 1e6),
            "momentum": parse_number(outer_momentum, "outer_momentum", 0, 1),
        }
        self._due_since: float | None = None
        super().__init__(
            model,
            inner,
            averager,
            batch_size=batch_size,
            scheduler=scheduler,
            offload=offload,
            checkpoint_dir=checkpoint_dir,
            when_alone=when_alone,
            terms="DiLoCo",
        )

    def _new_work(self) -> LocalSteps:
        work = super()._new_work()
        work.local_steps = self._local_steps
        return work

    def _settings(self, replica: Replica) -> Tree:
        return self._outer

    def _advance(self, work: LocalSteps, stepper: Stepper) -> None:
        is_first = work.batches == 1 and stepper.last_result is None
        status = stepper.publish(confirm=is_first or work.batches >= self._local_steps)
        if status.donors:
            stepper.catch_up.to_head(returning=True)
        if work.batches >= self._local_steps or self._should_cut_short(status.due, is_late=stepper.catch_up.is_late):
            stepper.take_step(after_catching_up=True)
            work.batches, self._due_since = 0, None

    def _should_cut_short(self, others_wait: bool, *, is_late: bool) -> bool:
        """A late or slow trainer gives what it has before the others' patience runs out, instead of losing it all."""
        if not others_wait:
            self._due_since = None
            return False
        self._due_since = self._due_since or monotonic()
        patience_seconds = self._trainer.link.trainer.patience_seconds
        return is_late or monotonic() - self._due_since >= patience_seconds / 2
