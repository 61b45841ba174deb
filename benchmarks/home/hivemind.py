"""`hivemind.Optimizer` 1.1.12 in its delayed mode, which is its counterpart of PowerSGD with overlap."""

from collections.abc import Callable
from functools import partial

import hivemind
import torch
from hivemind.compression import Float16Compression
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager

from benchmarks.home.methods import BATCH_SIZE, TARGET_BATCH_SIZE, Stepping
from benchmarks.training.fleet import Seat
from benchmarks.training.systems.hivemind import NEVER, full_group, join_dht, once_all_are_there


def delayed(seat: Seat, model: torch.nn.Module, make_inner: Callable[..., torch.optim.Optimizer]) -> Stepping:
    optimizer = hivemind.Optimizer(
        dht=join_dht(seat),
        run_id="benchmark",
        params=list(model.parameters()),
        optimizer=make_inner,
        batch_size_per_step=BATCH_SIZE,
        target_batch_size=TARGET_BATCH_SIZE,
        offload_optimizer=True,
        delay_optimizer_step=True,
        delay_grad_averaging=True,
        grad_compression=Float16Compression(),
        grad_averager_factory=partial(PowerSGDGradientAverager, averager_rank=4, **full_group(seat)),
        average_state_every=NEVER,
        matchmaking_time=5,
        averager_opts=full_group(seat),
    )
    return Stepping(once_all_are_there(optimizer).step, lambda: optimizer.local_epoch)
