"""What committed attempts show of the peers' links.

Every link carries its bytes within the attempt's time, which gives a lower bound on its speed. The bound is the
speed itself for a link that set the pace: one whose uploads the reducers spent most of the attempt waiting for.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from averager.v1 import swarm_pb2 as pb
from averager.vector import encoded_size

_REMEMBERED_SECONDS = 60.0
_SHORTEST_TELLING_SECONDS = 0.5  # a shorter attempt is mostly latency
_PACING = 0.5  # of an attempt's time


@dataclass(frozen=True, slots=True)
class Speed:
    mbps: float
    is_saturated: bool
    seen_at: float


class Speeds:
    def __init__(self) -> None:
        self.by_peer: dict[str, Speed] = {}

    def observe(self, plan: pb.Plan, flows: Mapping[str, Iterable[pb.Flow]], seconds: float, now: float) -> None:
        """`flows` holds each peer's incoming streams."""
        self.by_peer = {p: speed for p, speed in self.by_peer.items() if speed.seen_at > now - _REMEMBERED_SECONDS}
        pacing = _pacing(flows, seconds) if seconds >= _SHORTEST_TELLING_SECONDS else set()
        for peer, size in _bytes_each_way(plan).items() if seconds > 0 else ():
            speed, known = Speed(8e-6 * size / seconds, peer in pacing, now), self.by_peer.get(peer)
            if size and (known is None or speed.is_saturated or speed.mbps > known.mbps):
                self.by_peer[peer] = speed


def _bytes_each_way(plan: pb.Plan) -> dict[str, float]:
    contributors = {contribution.peer for contribution in plan.contributions}
    sizes = {share.peer: encoded_size(share.stop - share.start, plan.result_dtype) for share in plan.shares}
    whole, n = sum(sizes.values()), len(contributors)
    return {peer: n * size for peer, size in sizes.items()} | {
        peer: whole + (n - 2) * sizes.get(peer, 0) for peer in contributors
    }


def _pacing(flows: Mapping[str, Iterable[pb.Flow]], seconds: float) -> set[str]:
    """A slow upload could be either end's doing, so one that has a quick upload too is cleared."""
    slow: set[str] = set()
    quick: set[str] = set()
    for reducer, incoming in flows.items():
        for flow in incoming:
            if flow.is_upload and flow.fraction > 0:
                (slow if flow.seconds / flow.fraction > _PACING * seconds else quick).update((flow.sender, reducer))
    return slow - quick
