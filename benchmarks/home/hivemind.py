"""`hivemind.Optimizer` 1.1.12 in its two modes that average in the background."""

from collections.abc import Callable
from functools import partial
from typing import Any

import hivemind
import torch
from hivemind.compression import Float16Compression
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager

from benchmarks.home.methods import BATCH_SIZE, LOCAL_STEPS, TARGET_BATCH_SIZE, Stepping
from benchmarks.training.fleet import TRAINERS, Seat
from benchmarks.training.systems.hivemind import NEVER, full_group, join_dht, once_all_are_there

MakeInner = Callable[..., torch.optim.Optimizer]


def delayed(seat: Seat, model: torch.nn.Module, make_inner: MakeInner) -> Stepping:
    """Its counterpart of `SwarmOptimizer` with PowerSGD and overlap."""
    return _connect(
        seat,
        model,
        make_inner,
        target_batch_size=TARGET_BATCH_SIZE,
        offload_optimizer=True,
        delay_optimizer_step=True,
        delay_grad_averaging=True,
        grad_compression=Float16Compression(),
        grad_averager_factory=partial(PowerSGDGradientAverager, averager_rank=4, **full_group(seat)),
        average_state_every=NEVER,
    )


def local(seat: Seat, model: torch.nn.Module, make_inner: MakeInner) -> Stepping:
    """Its counterpart of `DiLoCo` with overlap."""
    return _connect(
        seat,
        model,
        make_inner,
        target_batch_size=LOCAL_STEPS * TRAINERS * BATCH_SIZE,
        use_local_updates=True,
        delay_state_averaging=True,
        state_averaging_compression=Float16Compression(),
    )


def _connect(seat: Seat, model: torch.nn.Module, make_inner: MakeInner, **mode: Any) -> Stepping:
    optimizer = hivemind.Optimizer(
        dht=join_dht(seat),
        run_id="benchmark",
        params=list(model.parameters()),
        optimizer=make_inner,
        batch_size_per_step=BATCH_SIZE,
        matchmaking_time=5,
        averager_opts=full_group(seat),
        **mode,
    )
    return Stepping(once_all_are_there(optimizer).step, lambda: optimizer.local_epoch)
