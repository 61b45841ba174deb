"""DiLoCo (Douillard et al., 2023): many local steps, then one averaged change through outer Nesterov momentum.

Fragments and overlap follow Streaming DiLoCo, and top-k follows SparseLoCo.
"""

import torch

from averager.config.values import parse_count, parse_number, parse_switch
from averager.errors import ConfigError
from averager.replica.replica import Replica, Tree
from averager_client._optim.arguments import Folder, Optimizers, Schedulers, parse_target, require_instance, wrap
from averager_client._optim.base import SwarmWrapper
from averager_client._optim.pace import ByBatches, BySamples
from averager_client._optim.work.changes import LocalSteps, StreamedSteps
from averager_client._rounds.averager import Averager


class _Default(float):
    """Tells a default from the same number when a script gives it."""


class DiLoCo(SwarmWrapper[LocalSteps]):
    """For links too slow to talk at every step. After each outer step the shared weights are equal on all trainers.

    Args:
        model: The module whose parameters `inner` optimizes.
        inner: Takes the local steps. It may be a list of optimizers.
        averager: The run to train with. It serves one optimizer.
        batch_size: Samples in each batch. A trainer's change is weighted by its samples.
        local_steps: Calls of `step()` in which every weight is sent once.
        outer_lr: The outer learning rate. With topk it defaults to 1.
        outer_momentum: The outer Nesterov momentum. With topk it defaults to 0.
        scheduler: Built on `inner`, or a list of them. It is stepped after each local step.
        fragments: The parts of the model that outer steps send in turn. Equal across a run.
        target_batch_size: Samples of the whole run in which every weight is sent once, in place of `local_steps`.
        offload: Keeps the outer state in host memory, and lets `inner` work in the parameters' own dtype.
        overlap: Local steps go on while an outer step travels.
        checkpoint_dir: It resumes from this folder, and saves there in the background and when the Averager closes.
        when_alone: "raise" for `RunEnded` once the others have left, or "wait" until more arrive.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        inner: Optimizers,
        averager: Averager,
        *,
        batch_size: int,
        local_steps: int = 100,
        outer_lr: float = _Default(0.7),
        outer_momentum: float = _Default(0.9),
        scheduler: Schedulers = None,
        fragments: int = 1,
        target_batch_size: int | None = None,
        offload: bool = False,
        overlap: bool = False,
        checkpoint_dir: Folder = None,
        when_alone: str = "raise",
    ) -> None:
        require_instance(averager, Averager, "averager")
        self._local_steps = parse_count(local_steps, "local_steps")
        self._fragments = parse_count(fragments, "fragments")
        target, overlap = parse_target(target_batch_size), parse_switch(overlap, "overlap")
        if self._fragments > 1:
            _require_enough_for(self._fragments, self._local_steps, inner)
        if averager._trainer.compression.is_sparse:  # its error buffer takes the place of momentum
            outer_lr = 1.0 if isinstance(outer_lr, _Default) else outer_lr
            outer_momentum = 0.0 if isinstance(outer_momentum, _Default) else outer_momentum
        self._outer = {
            "lr": parse_number(outer_lr, "outer_lr", 0, 1e6),
            "momentum": parse_number(outer_momentum, "outer_momentum", 0, 1),
        }
        samples_a_step = -(-target // self._fragments)
        pace = BySamples(samples_a_step) if target else ByBatches(averager._trainer.link.trainer.patience_seconds)
        unusual = {"fragments": self._fragments if self._fragments > 1 else 0, "target_batch_size": target}
        terms = " and ".join(f"{name}={value}" for name, value in unusual.items() if value)
        super().__init__(
            model,
            inner,
            averager,
            batch_size=batch_size,
            scheduler=scheduler,
            offload=offload,
            checkpoint_dir=checkpoint_dir,
            when_alone=when_alone,
            work_type=StreamedSteps if overlap or self._fragments > 1 else LocalSteps,
            advance=pace.advance,
            terms=f"DiLoCo with {terms}" if terms else "DiLoCo",  # as in the first release
            target_batch_size=samples_a_step,
            overlap=overlap,
        )

    def _new_work(self) -> LocalSteps:
        work = super()._new_work()
        work.local_steps, work.fragments = self._local_steps, self._fragments
        return work

    def _settings(self, replica: Replica) -> Tree:
        return self._outer


def _require_enough_for(fragments: int, local_steps: int, inner: Optimizers) -> None:
    if fragments > local_steps:
        raise ConfigError(f"fragments={fragments} needs at least as many local_steps, found {local_steps}.")
    tensors = sum(parameter.requires_grad for group in wrap(inner, None).groups for parameter in group["params"])
    if fragments > tensors:
        raise ConfigError(f"fragments={fragments} needs at least as many trainable tensors, found {tensors}.")
