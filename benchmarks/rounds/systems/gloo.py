"""`torch.distributed` on gloo: one all-reduce of one flat fp16 buffer, allocated ahead of time."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from benchmarks.rounds.systems import Average, Seat


@contextlib.contextmanager
def connect(seat: Seat, tensors: list[torch.Tensor]) -> Iterator[Average]:
    sizes = [tensor.numel() for tensor in tensors]
    flat = torch.zeros(sum(sizes), dtype=torch.float16)
    pairs = [(tensor.view(-1), part) for tensor, part in zip(tensors, flat.split(sizes), strict=True)]

    def average() -> None:
        for tensor, part in pairs:
            part.copy_(tensor)
        dist.all_reduce(flat.div_(seat.peers))
        for tensor, part in pairs:
            tensor.copy_(part)

    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    store = (seat.scratch / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=seat.index, world_size=seat.peers)
    try:
        yield average
    finally:
        dist.destroy_process_group()
