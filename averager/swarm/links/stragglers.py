"""Finding a straggler: the one peer without which an attempt would clearly end sooner."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from averager.wire import pb

# A fresh attempt has to move everything again, and the others' shares grow.
_RESTART_FACTOR = 3


class Straggler(NamedTuple):
    peer: str
    seconds_left: float


class _Pace(NamedTuple):
    ends: tuple[str, str]
    total_seconds: float
    seconds_left: float


def find_straggler(flows: Mapping[str, Iterable[pb.Flow]], margin_seconds: float) -> Straggler | None:
    """`flows` holds each peer's incoming streams. Leaving the straggler out must save more than the margin."""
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

    def is_worth_leaving_out(peer: str) -> bool:
        return slowest.seconds_left > _RESTART_FACTOR * seconds_without(peer) + margin_seconds

    def least_suspect_last(peer: str) -> tuple[bool, float, float]:
        """Being on every stream, as a lone reducer is, proves nothing. A peer with a fast stream is less suspect."""
        return all(peer in pace.ends for pace in paces), seconds_without(peer), -fastest_flow_seconds(peer)

    # Either end of the slowest stream may be at fault.
    suspects = [peer for peer in slowest.ends if is_worth_leaving_out(peer)]
    return Straggler(min(suspects, key=least_suspect_last), slowest.seconds_left) if suspects else None
