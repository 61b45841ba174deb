"""One share of one attempt, at its reducer.

A chunk is summed once every sender's part of it is here, in float32 and in the plan's order. Its mean is encoded
once, and everyone gets those same bytes.
"""

import time
from collections import deque
from collections.abc import Callable

import torch

from averager.compression.codecs import Encoded, decode, encode
from averager.errors import ProtocolError
from averager.exchange.meter import FlowMeter
from averager.tasks import Signal
from averager.v1 import swarm_pb2 as pb
from averager.v1.tensor_pb2 import DTYPE_FLOAT32
from averager.vector import chunk_ranges

_CHUNKS_AHEAD = 2  # of the slowest sender. Past that a stream is not read, and flow control holds its sender back.


class AttemptOver(Exception):
    """The attempt has ended at this peer or at its reducer, and the leader knows why."""


class Reduction:
    def __init__(self, plan: pb.Plan, share: pb.Share, on_failure: Callable[[str, Exception], None]) -> None:
        self.on_failure = on_failure  # for streams to call, with the sender whose chunk could not be used
        self.ranges = share_ranges(plan, share)
        self.meters: dict[str, FlowMeter] = {}
        self.bytes_sent = 0
        self._dtype = plan.result_dtype
        self._exact_from = exact_from(plan)
        self._weights = peer_weights(plan)
        self._inboxes: dict[str, deque[Encoded]] = {peer: deque() for peer, w in self._weights.items() if w}
        self._admitted: set[str] = set()
        self._means: list[tuple[Encoded, float]] = []  # each with the time that it was ready
        self._advanced = Signal()
        self._over = False

    def admit(self, sender: str) -> int:
        """Returns how many chunks the sender owes."""
        if sender not in self._weights or sender in self._admitted:
            raise ProtocolError(f"peer {sender!r} has no stream left to open in this attempt")
        self._admitted.add(sender)
        return len(self.ranges) if sender in self._inboxes else 0

    async def add(self, sender: str, chunk: Encoded) -> None:
        self._raise_if_over()
        inbox = self._inboxes[sender]
        require_range(chunk, self.ranges[len(self._means) + len(inbox)])
        inbox.append(chunk)
        if len(inbox) == 1 and all(self._inboxes.values()):
            self._means.append((self._reduce(), time.monotonic()))
            self._advanced.notify()
        while len(inbox) >= _CHUNKS_AHEAD:
            await self._advanced.wait()
            self._raise_if_over()

    async def mean(self, index: int) -> tuple[Encoded, float]:
        while index >= len(self._means):
            self._raise_if_over()
            await self._advanced.wait()
        return self._means[index]

    def close(self) -> None:
        self._over = True
        self._means = []
        self._inboxes.clear()
        self._advanced.notify()

    def _reduce(self) -> Encoded:
        (weight, first), *rest = [(self._weights[peer], inbox.popleft()) for peer, inbox in self._inboxes.items()]
        total = decode(first).mul_(weight)
        scratch = torch.empty_like(total)
        for weight, chunk in rest:
            total.add_(decode(chunk, out=scratch), alpha=weight)
        return encode(total, DTYPE_FLOAT32 if first.offset >= self._exact_from else self._dtype, first.offset)

    def _raise_if_over(self) -> None:
        if self._over:
            raise AttemptOver


def exact_from(plan: pb.Plan) -> int:
    return (plan.shares[-1].stop if plan.shares else 0) - plan.exact_values


def share_ranges(plan: pb.Plan, share: pb.Share) -> list[tuple[int, int]]:
    return list(chunk_ranges(share.start, share.stop, plan.chunk_values, exact_from(plan)))


def peer_weights(plan: pb.Plan) -> dict[str, float]:
    """Each contributing peer's part of the total weight, in the plan's order. Normalised, so no sum overflows."""
    total = sum(contribution.weight for contribution in plan.contributions)
    weights: dict[str, float] = {}
    for contribution in plan.contributions:
        weights[contribution.peer] = weights.get(contribution.peer, 0.0) + contribution.weight / total
    return weights


def require_range(chunk: Encoded, expected: tuple[int, int]) -> None:
    if (chunk.offset, chunk.stop) != expected:
        raise ProtocolError(f"expected values {expected[0]} to {expected[1]}, found {chunk.offset} to {chunk.stop}")
