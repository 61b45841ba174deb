"""Finding the one peer without which an attempt would clearly end sooner."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from averager.v1 import swarm_pb2 as pb

# A fresh attempt has to move everything again, and the others' shares grow.
_RESTART_FACTOR = 3


@dataclass(frozen=True, slots=True)
class Crawl:
    peer: str
    seconds_left: float


@dataclass(frozen=True, slots=True)
class _Pace:
    ends: tuple[str, str]
    total_seconds: float
    seconds_left: float


def find_crawler(flows: Mapping[str, Iterable[pb.Flow]], margin_seconds: float) -> Crawl | None:
    """`flows` holds each peer's incoming streams. Leaving the crawler out must save more than the margin."""
    paces = [
        _Pace((flow.sender, receiver), flow.seconds / flow.fraction, flow.seconds / flow.fraction - flow.seconds)
        for receiver, incoming in flows.items()
        for flow in incoming
        if flow.fraction > 0
    ]
    if not paces:
        return None
    slowest = max(paces, key=lambda pace: pace.seconds_left)

    def seconds_without(peer: str) -> float:
        return max((pace.total_seconds for pace in paces if peer not in pace.ends), default=0.0)

    def fastest_flow_seconds(peer: str) -> float:
        return min(pace.total_seconds for pace in paces if peer in pace.ends)

    # Either end of the slowest stream may be at fault. One that has a fast stream too is the less likely.
    suspect = min(slowest.ends, key=lambda peer: (seconds_without(peer), -fastest_flow_seconds(peer)))
    if slowest.seconds_left > _RESTART_FACTOR * seconds_without(suspect) + margin_seconds:
        return Crawl(suspect, slowest.seconds_left)
    return None
