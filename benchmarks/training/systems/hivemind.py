"""`hivemind.Optimizer` 1.1.12 in its three modes, each with the settings under which it is fastest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import hivemind
import torch
from hivemind.compression import Float16Compression
from hivemind.optim.grad_averager import GradientAverager
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager
from hivemind.p2p import P2P

from benchmarks.rounds.systems import wait_until
from benchmarks.training.fleet import TRAINERS, Seat
from benchmarks.training.recipe import BATCH_SIZE, POWERSGD_RANK, Recipe
from benchmarks.training.systems import Train

NEVER = 10**9
LOCAL_STEPS = 20


def fp16(seat: Seat, recipe: Recipe) -> Train:
    return _averaging_gradients(seat, recipe, GradientAverager)


def powersgd(seat: Seat, recipe: Recipe) -> Train:
    return _averaging_gradients(seat, recipe, partial(PowerSGDGradientAverager, averager_rank=POWERSGD_RANK))


def local(seat: Seat, recipe: Recipe) -> Train:
    """Every batch is a local step, and the weights are averaged in the background."""
    optimizer = _optimizer(
        seat,
        recipe,
        target_batch_size=LOCAL_STEPS * TRAINERS * BATCH_SIZE,
        use_local_updates=True,
        state_averaging_compression=Float16Compression(),
    )

    def train(batch: torch.Tensor) -> bool:
        recipe.backward(batch)
        optimizer.step()
        recipe.scheduler.step()
        return True

    return train


def _averaging_gradients(seat: Seat, recipe: Recipe, averager: Callable[..., GradientAverager]) -> Train:
    optimizer = _optimizer(
        seat,
        recipe,
        target_batch_size=TRAINERS * BATCH_SIZE,
        scheduler=recipe.scheduler,
        grad_compression=Float16Compression(),
        grad_averager_factory=partial(averager, **full_group(seat)),
        average_state_every=NEVER,  # by default all weights are averaged too, at every step
    )

    def train(batch: torch.Tensor) -> bool:
        before = optimizer.local_epoch
        recipe.backward(batch)
        optimizer.step()
        return optimizer.local_epoch > before

    return train


def _optimizer(seat: Seat, recipe: Recipe, **mode: Any) -> hivemind.Optimizer:
    optimizer = hivemind.Optimizer(
        dht=join_dht(seat),
        run_id="benchmark",
        optimizer=recipe.inner,
        batch_size_per_step=BATCH_SIZE,
        matchmaking_time=5,
        averager_opts=full_group(seat),
        **mode,
    )
    return once_all_are_there(optimizer)


def once_all_are_there(optimizer: hivemind.Optimizer) -> hivemind.Optimizer:
    """A peer shows only once it has reported a sample, and one that sees no others steps alone."""
    optimizer.tracker.report_local_progress(local_epoch=0, samples_accumulated=1)
    wait_until(lambda: optimizer.tracker.global_progress.num_peers == TRAINERS)
    return optimizer


def full_group(seat: Seat) -> dict[str, Any]:
    """A full group starts at once. Any other waits out the matchmaking time."""
    return {"target_group_size": TRAINERS, "bandwidth": seat.mbit}


def join_dht(seat: Seat) -> hivemind.DHT:
    P2P._UNIX_SOCKET_PREFIX = f"/unix{seat.board.directory}/"  # else it leaves sockets behind in /tmp
    dht = hivemind.DHT(
        initial_peers=[seat.board.read("first-peer")] if seat.index else None,
        host_maddrs=[f"/ip4/{seat.ip}/tcp/0"],
        nat_port_map=False,
        auto_nat=False,
        start=True,
    )
    if seat.index == 0:
        seat.board.post("first-peer", str(dht.get_visible_maddrs()[0]))
    return dht
