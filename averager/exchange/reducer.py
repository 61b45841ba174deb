"""One share of one attempt, at its reducer.

A range is reduced once every part of it is here. The result is encoded once, and everyone gets those same bytes.
A forecast does not have the weights, so under one nothing is summed until every sender has declared its own.
"""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch

from averager.compression.chunks import Encoded, encode_mean
from averager.compression.staging import EncodedVector
from averager.errors import ProtocolError
from averager.exchange.meter import FlowMeter
from averager.exchange.parts import Part, exact_from, median, parts_of, share_ranges, weighted_sum
from averager.tasks import Signal
from averager.wire import pb
from averager.wire.checks import check_weights
from averager.wire.formats import FORMATS
from averager.wire.vector import dtype_at

Reporter = Callable[[pb.Progress], None]

_RANGES_AHEAD = 2  # of the slowest sender. Past that a stream is not read, and flow control holds its sender back.


class AttemptOver(Exception):
    """The attempt has ended at this peer or at its reducer, and the leader knows why."""


class Reducer:
    def __init__(self, plan: pb.Plan, share: pb.Share, staged: EncodedVector, report: Reporter) -> None:
        self.plan, self.peer = copy.copy(plan) if plan.is_forecast else plan, share.peer
        self.ranges = share_ranges(plan, share)
        self.meters: dict[str, FlowMeter] = {}
        self.bytes_sent = 0
        self._staged: EncodedVector | None = staged
        self._report = report
        self._exact_from = exact_from(plan)
        self._parts: list[Part] = []
        self._dtypes: dict[str, list[pb.WireDtype]] = {}  # of each sender's chunks for one range
        self._inboxes: dict[str, deque[Encoded]] = {}
        self._unopened = {contribution.peer for contribution in plan.contributions}
        self._undeclared: dict[str, list[pb.Contribution]] = {}  # by sender
        self._refusals: dict[str, ProtocolError] = {}
        self._norms: list[float] = []
        self._means: list[tuple[Encoded, float]] = []  # each with the time that it was ready
        self._advanced, self._declared = Signal(), Signal()
        for line in self.plan.contributions if plan.is_forecast else ():
            if not line.is_keeper:
                self._undeclared.setdefault(line.peer, []).append(line)
        if not self._undeclared:
            self._expect_parts()

    async def admit(self, sender: str, weights: Sequence[float]) -> int:
        """Returns how many chunks the sender must upload."""
        if sender not in self._unopened:
            raise ProtocolError(f"peer {sender!r} has no stream left to open in this attempt")
        self._unopened.remove(sender)
        if sender in self._undeclared:
            self._declare(sender, weights)
        while self._undeclared:
            self._raise_if_over()
            await self._declared.wait()
        return len(self.ranges) * len(self._dtypes.get(sender, ()))

    async def add(self, sender: str, chunk: Encoded) -> None:
        self._raise_if_over()
        inbox, width = self._inboxes[sender], len(self._dtypes[sender])
        require_range(chunk, self.ranges[len(self._means) + len(inbox) // width])
        planned = dtype_at(chunk.offset, self._exact_from, self._dtypes[sender][len(inbox) % width])
        if chunk.dtype != planned:
            raise ProtocolError(f"expected {FORMATS[planned].name}, found {FORMATS[chunk.dtype].name}")
        inbox.append(chunk)
        if len(inbox) == width and all(len(self._inboxes[peer]) >= len(owed) for peer, owed in self._dtypes.items()):
            self._advance()
        while len(inbox) >= _RANGES_AHEAD * width:
            await self._advanced.wait()
            self._raise_if_over()

    def refuse(self, sender: str, error: ProtocolError) -> None:
        """Fails the attempt over a sender's chunks, and tells that sender why."""
        self._refusals[sender] = error
        self._advanced.notify()
        self._report(pb.Progress(stage=pb.STAGE_FAILED, reason=str(error), bad_sender=sender))

    async def mean(self, receiver: str, index: int) -> tuple[Encoded, float]:
        while index >= len(self._means):
            if receiver in self._refusals:
                raise self._refusals.pop(receiver)
            self._raise_if_over()
            await self._advanced.wait()
        return self._means[index]

    def close(self) -> None:
        self._staged, self._means = None, []
        self._inboxes.clear()
        self._advanced.notify()
        self._declared.notify()

    def _declare(self, sender: str, weights: Sequence[float]) -> None:
        try:
            check_weights(weights, len(self._undeclared[sender]))
        except ProtocolError as error:
            self.refuse(sender, error)
            raise
        for line, weight in zip(self._undeclared.pop(sender), weights, strict=True):
            line.weight = weight
        if not self._undeclared:
            self._expect_parts()
            self._declared.notify()

    def _expect_parts(self) -> None:
        self._parts = parts_of(self.plan)
        self._norms = [0.0] * len(self._parts)
        for part in self._parts:
            self._dtypes.setdefault(part.peer, []).append(part.dtype)
            self._inboxes[part.peer] = deque()

    def _advance(self) -> None:
        assert self._staged is not None
        chunks = [self._inboxes[part.peer].popleft() for part in self._parts]
        offset = chunks[0].offset
        mean = encode_mean(self._reduce(chunks), dtype_at(offset, self._exact_from, self.plan.result_dtype), offset)
        self._means.append((self._staged.put(mean), time.monotonic()))
        self._advanced.notify()
        if len(self._means) == len(self.ranges) and self.plan.reduction == pb.REDUCTION_CLIPPED:
            self._report(pb.Progress(norms=self._norms))

    def _reduce(self, chunks: list[Encoded]) -> torch.Tensor:
        factors = [part.factor for part in self._parts]
        if self.plan.reduction == pb.REDUCTION_MEAN:
            return weighted_sum(factors, chunks)
        # The exact values are running statistics, which clipping would falsify.
        if self.plan.reduction == pb.REDUCTION_MEDIAN or chunks[0].offset >= self._exact_from:
            return median(chunks)
        norms: list[float] = []
        total = weighted_sum(factors, chunks, norms)
        self._norms = list(map(math.hypot, self._norms, norms))
        return total

    def _raise_if_over(self) -> None:
        if self._staged is None:
            raise AttemptOver


def require_range(chunk: Encoded, expected: tuple[int, int]) -> None:
    if (chunk.offset, chunk.stop) != expected:
        raise ProtocolError(f"expected values {expected[0]} to {expected[1]}, found {chunk.offset} to {chunk.stop}")
