"""hivemind 1.1.12, with the settings under which it is fastest."""

import contextlib
from collections.abc import Iterator
from typing import Any

import hivemind
import torch
from hivemind.compression import Float16Compression
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager
from hivemind.p2p import P2P

from benchmarks.rounds.systems import Average, Seat, wait_until

UNSHAPED_MBIT = 10_000


@contextlib.contextmanager
def connect(seat: Seat, tensors: list[torch.Tensor]) -> Iterator[Average]:
    with contextlib.ExitStack() as stack:
        dht = _join_dht(seat)
        stack.callback(dht.shutdown)
        averager = _averager(seat, tensors, dht)
        stack.callback(averager.shutdown)
        # The PowerSGD class's own `step` first copies accumulated gradients in, which is not averaging.
        yield lambda: hivemind.DecentralizedAverager.step(averager)


def _join_dht(seat: Seat) -> hivemind.DHT:
    P2P._UNIX_SOCKET_PREFIX = f"/unix{seat.scratch}/"  # Else it leaves sockets behind in /tmp.
    first = seat.scratch / "first-peer"
    if seat.index > 0:
        wait_until(first.exists)
    dht = hivemind.DHT(
        initial_peers=[first.read_text()] if seat.index > 0 else None,
        host_maddrs=[f"/ip4/{seat.ip}/tcp/0"],
        nat_port_map=False,
        auto_nat=False,
        start=True,
    )
    if seat.index == 0:
        draft = first.with_suffix(".draft")
        draft.write_text(str(dht.get_visible_maddrs()[0]))
        draft.rename(first)
    return dht


def _averager(seat: Seat, tensors: list[torch.Tensor], dht: hivemind.DHT) -> hivemind.DecentralizedAverager:
    settings: dict[str, Any] = {
        "dht": dht,
        "prefix": "benchmark",
        # A full group starts at once. Any other waits out five seconds of matchmaking.
        "target_group_size": seat.peers,
        "min_group_size": seat.peers,
        "bandwidth": seat.row.links[seat.index] or UNSHAPED_MBIT,
        "allow_state_sharing": False,
        "start": True,
    }
    if rank := seat.row.powersgd_rank:
        torch.manual_seed(0)  # Every peer must start from the same Q.
        for tensor in tensors:
            tensor.grad = tensor.detach()  # It reads shapes from the gradients of parameters.
        return PowerSGDGradientAverager(tensors, rank, averaged_grads=tensors, reuse_grad_buffers=True, **settings)
    return hivemind.DecentralizedAverager(tensors, compression=Float16Compression(), **settings)
