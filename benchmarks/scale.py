"""What a round costs as a swarm grows: real peers over loopback, all in this process. `make bench-scale`."""

import secrets
import statistics
import time
from collections import Counter
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

from averager.peer.driver import _SendQueue
from averager.security.gate import Gate
from averager.v1 import swarm_pb2 as pb
from averager_client import Averager

SIZES = (2, 4, 8, 16, 32)
VALUES = 2**21
WARMUP_ROUNDS, ROUNDS = 2, 5


class Counts:
    """Wraps the two places that every control message and every served call passes."""

    def __init__(self, stack: ExitStack) -> None:
        self.messages = Counter[type]()
        self.most_streams = Counter[Gate]()
        put, serve = _SendQueue.put, Gate.admit

        def counting_put(queue: _SendQueue, message: pb.Notice | pb.Order) -> None:
            self.messages[type(message)] += 1
            put(queue, message)

        def counting_serve(gate: Gate, *arguments: Any, **options: Any) -> Any:
            self.most_streams[gate] = max(self.most_streams[gate], len(gate._calls) + 1)
            return serve(gate, *arguments, **options)

        stack.enter_context(patch.object(_SendQueue, "put", counting_put))
        stack.enter_context(patch.object(Gate, "admit", counting_serve))


def main() -> None:
    torch.set_num_threads(1)
    print(f"{VALUES:,} values as fp16, TLS on. Heartbeats count as messages.")
    print("peers  round s  vectors sent, mean  most  leader's messages in  out  streams served, most")
    for size in SIZES:
        with ExitStack() as stack:
            _measure(_swarm(stack, size), Counts(stack))


def _swarm(stack: ExitStack, size: int) -> list[Averager]:
    options = {"compression": "fp16", "min_trainers": size, "secret": secrets.token_hex(16), "timeout": 120}
    first = stack.enter_context(Averager(**options))
    return [first, *(stack.enter_context(Averager(join=first.address, **options)) for _ in range(size - 1))]


def _measure(swarm: list[Averager], counts: Counts) -> None:
    for _ in range(WARMUP_ROUNDS):
        _round(swarm)
    counts.messages.clear()
    counts.most_streams.clear()
    seconds, sent = zip(*(_round(swarm) for _ in range(ROUNDS)), strict=True)
    vectors = [statistics.median(own) / (2 * VALUES) for own in zip(*sent, strict=True)]
    print(
        f"{len(swarm):5}  {statistics.median(seconds):7.2f}  {statistics.mean(vectors):18.2f}  {max(vectors):4.2f}  "
        f"{counts.messages[pb.Notice] / ROUNDS:20.0f}  {counts.messages[pb.Order] / ROUNDS:3.0f}  "
        f"{max(counts.most_streams.values()):20}"
    )


def _round(swarm: list[Averager]) -> tuple[float, list[int]]:
    tensors = [torch.full((VALUES,), float(index)) for index in range(len(swarm))]
    start = time.monotonic()
    futures = [averager.average_async(tensor) for averager, tensor in zip(swarm, tensors, strict=True)]
    sent = [future.result().bytes_sent for future in futures]
    seconds = time.monotonic() - start
    for tensor in tensors:
        torch.testing.assert_close(tensor, torch.full_like(tensor, (len(swarm) - 1) / 2))
    return seconds, sent


if __name__ == "__main__":
    main()
