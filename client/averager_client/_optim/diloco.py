"""DiLoCo (Douillard et al., 2023): many local steps, then one averaged change through outer Nesterov momentum."""

from collections.abc import Mapping
from time import monotonic
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from averager.config.values import parse_count, parse_number
from averager.replica.documents import plain_copy
from averager_client._optim.base import SwarmTraining
from averager_client._optim.state.replica import Replica, Tree, copy_into
from averager_client._optim.stepper import Stepper
from averager_client._rounds.averager import Averager
from averager_client._rounds.sequence import Load


class LocalReplica(Replica):
    """The model walks on its own from the `anchor`, and `pending` holds how far it has gone when it is sent."""

    steps_between_sketches = 1

    def __init__(
        self,
        model: torch.nn.Module,
        inner: torch.optim.Optimizer,
        scheduler: LRScheduler | None,
        *,
        local_steps: int,
        outer: Tree,
    ) -> None:
        super().__init__(model, inner, scheduler)
        self.batches = 0  # since the last outer step
        self._local_steps = local_steps
        self._outer = outer
        self._anchor = {name: weight.clone() for name, weight in self.weights.values.items()}
        self._momentum = {name: torch.zeros_like(change) for name, change in self.pending.items()}

    @property
    def shared_weights(self) -> dict[str, torch.Tensor]:
        return self._anchor

    def outer_state(self) -> dict[str, torch.Tensor]:
        return self._momentum

    def walk(self, gradients: Mapping[str, torch.Tensor] | None, samples: int) -> None:
        self.batches += 1
        if gradients is not None:
            self.inner.step(gradients)
            self.samples += samples
            self.used |= gradients.keys()
        self.inner.schedule_to(min(self.inner.scheduled + 1, (self.history.step + 1) * self._local_steps))

    def contribution(self) -> Load:
        for name, weight in self.weights.values.items():
            torch.sub(self._anchor[name], weight, out=self.pending[name])
        return super().contribution()

    def forget_own_work(self) -> None:
        super().forget_own_work()
        if self.history.step:  # at the start, trainers stay in time even if one's weights were replaced
            self.batches = 0
        self._return_to_anchor()

    def own_work(self) -> Tree:
        weights = plain_copy(self.weights.values) if self.samples else {}
        return super().own_work() | {"tensors": weights, "batches": self.batches}

    def restore_own_work(self, work: Mapping[str, Any]) -> None:
        super().restore_own_work(work)
        self.batches = work.get("batches", 0)
        copy_into(self.weights.values, work["tensors"])
        self.weights.publish()

    def _settings(self) -> Tree:
        return self._outer

    def _update(self, settings: Tree, used: list[str]) -> None:
        for name in used:
            change, momentum = self.pending[name], self._momentum[name]
            momentum.mul_(settings["momentum"]).add_(change)
            self._anchor[name].sub_(change.add_(momentum, alpha=settings["momentum"]), alpha=settings["lr"])
        self._return_to_anchor()
        self.batches = 0
        self.inner.schedule_to((self.history.step + 1) * self._local_steps)

    def _return_to_anchor(self) -> None:
        copy_into(self.weights.values, self._anchor)
        self.weights.publish()


class DiLoCo(SwarmTraining[LocalReplica]):
    """For links too slow to talk at every step. When `step()` has finished an outer step, all replicas are equal.

    Args:
        model: The module whose parameters `inner` optimizes.
        inner: Takes the local steps.
        averager: The run to train with. It serves one optimizer.
        batch_size: Samples in each batch. A trainer's change is weighted by its samples.
        local_steps: Calls of `step()` in each outer step.
        outer_lr: The outer learning rate.
        outer_momentum: The outer Nesterov momentum.
        scheduler: Built on `inner`. It is stepped after each local step.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        inner: torch.optim.Optimizer,
        averager: Averager,
        *,
        batch_size: int,
        local_steps: int = 100,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        scheduler: LRScheduler | None = None,
    ) -> None:
        self._local_steps = parse_count(local_steps, "local_steps")
        self._outer = {
            "lr": parse_number(outer_lr, "outer_lr", 0, 1e6),
            "momentum": parse_number(outer_momentum, "outer_momentum", 0, 1),
        }
        self._due_since: float | None = None
        super().__init__(model, inner, averager, batch_size=batch_size, scheduler=scheduler, terms="DiLoCo")

    def _new_replica(self) -> LocalReplica:
        return LocalReplica(self._model, self._inner, self._scheduler, local_steps=self._local_steps, outer=self._outer)

    def _take_batch(self, replica: LocalReplica, gradients: dict[str, torch.Tensor] | None, samples: int) -> None:
        replica.walk(gradients, samples)

    def _advance(self, replica: LocalReplica, stepper: Stepper) -> None:
        is_first = replica.batches == 1 and stepper.last_result is None
        tally = stepper.publish(confirm=is_first or replica.batches >= self._local_steps)
        if tally.donors:
            stepper.catch_up(returning=True)
        if replica.batches >= self._local_steps or self._should_cut_short(tally.due, is_late=stepper.is_late):
            stepper.take_step(after_catching_up=True)
            replica.batches, self._due_since = 0, None

    def _should_cut_short(self, others_wait: bool, *, is_late: bool) -> bool:
        """A late or slow trainer gives what it has before the others' patience runs out, instead of losing it all."""
        if not others_wait:
            self._due_since = None
            return False
        self._due_since = self._due_since or monotonic()
        patience_seconds = self._trainer.attachment.trainer.patience_seconds
        return is_late or monotonic() - self._due_since >= patience_seconds / 2
