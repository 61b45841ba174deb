"""Splitting a vector among reducers so that the slowest link finishes soonest."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from averager import limits
from averager.wire import pb
from averager.wire.vector import BLOCK, LARGEST_CHUNK, MOST_CHUNKS, length_of, padded

_SMALLEST_SHARE = 128 * BLOCK  # for four senders. Below this another stream costs more than it saves.
_SMALLEST_FRACTION = 1 / 128  # likewise
_SMALLEST_CHUNK = 4 * BLOCK
_CHUNK_SECONDS = 0.008  # on a link. Shorter chunks would make the CPU the limit, which looks like a slower link.
_MOST_CHUNKS_FOR_TIME = 192  # that a slow link splits a vector into. Limits on their size may ask for more.
_MOST_CHUNKS_FOR_LATENCY = 16  # in a share
_VALUES_AT_A_REDUCER = 16 * LARGEST_CHUNK  # in one chunk from each sender


@dataclass(frozen=True, slots=True)
class Candidate:
    peer: str
    mbps: float
    contributes: bool


def assign_shares(values: int, contributors: int, candidates: Sequence[Candidate], tile: int = BLOCK) -> list[pb.Share]:
    """Among equals, the earlier candidate is preferred."""
    most = max(1, min(limits.REDUCERS, values * max(contributors // 4, 1) // _SMALLEST_SHARE))
    fractions = water_fill(contributors, candidates)
    best, *rest = sorted(candidates, key=lambda c: -round(fractions[c.peer], 4))[:most]
    fractions = water_fill(contributors, [best, *rest])
    chosen = [best, *(c for c in rest if fractions[c.peer] >= _SMALLEST_FRACTION)]
    fractions = water_fill(contributors, chosen)

    tiles = values // tile
    stops = [tile * round(tiles * end) for end in itertools.accumulate(fractions.values())]
    bounds = itertools.pairwise([0, *stops[:-1], values])
    return [
        pb.Share(peer=peer, start=start, stop=stop)
        for peer, (start, stop) in zip(fractions, bounds, strict=True)
        if stop > start
    ]


def fractions_of(shares: Sequence[pb.Share]) -> dict[str, float]:
    return {share.peer: (share.stop - share.start) / length_of(shares) for share in shares}


def traffic(contributors: int, contributes: bool, fraction: float) -> float:
    """What a peer moves each way, in vectors."""
    return 1 + (contributors - 2) * fraction if contributes else contributors * fraction


def water_fill(contributors: int, candidates: Sequence[Candidate]) -> dict[str, float]:
    """Each candidate's fraction of the vector."""
    fractions = dict.fromkeys((candidate.peer for candidate in candidates), 0.0)
    if contributors <= 2 and (free := [c.peer for c in candidates if c.contributes]):
        return fractions | dict.fromkeys(free, 1 / len(free))  # a share costs these nothing

    def base(candidate: Candidate) -> float:
        """Its time with no share."""
        return candidate.contributes / candidate.mbps

    def width(candidate: Candidate) -> float:
        """The fraction that it reduces in each further unit of time."""
        return candidate.mbps / (contributors - 2 if candidate.contributes else contributors)

    level, volume, surface = float("inf"), 1.0, 0.0
    for candidate in sorted(candidates, key=base):
        if base(candidate) < level:
            volume += base(candidate) * width(candidate)
            surface += width(candidate)
            level = volume / surface
    return {c.peer: max(0.0, level - base(c)) * width(c) for c in candidates}


def chunk_values(
    shares: Sequence[pb.Share], senders: int, seconds: float, tile: int = BLOCK, last_seconds: float = 0.0
) -> int:
    """For an exchange that should take this long. Each chunk costs CPU time, and a link idles for one at each end.

    TCP spreads even a few kilobytes over a good part of a round trip, which only the last exchange's time shows.
    """
    largest, lanes = max((share.stop - share.start for share in shares), default=0), max(len(shares), 1)
    for_bandwidth = min(seconds / _CHUNK_SECONDS, _MOST_CHUNKS_FOR_TIME) / lanes
    for_latency = min(last_seconds / _CHUNK_SECONDS / lanes, _MOST_CHUNKS_FOR_LATENCY)
    by_time = max(math.ceil(largest / max(round(max(for_bandwidth, for_latency)), 1)), _SMALLEST_CHUNK)
    wanted = min(by_time, _VALUES_AT_A_REDUCER // senders, LARGEST_CHUNK)
    return padded(max(wanted, -(-length_of(shares) // MOST_CHUNKS)), tile)


def slowest_seconds(
    megabits: float, fractions: Mapping[str, float], contributors: Collection[str], mbps: Mapping[str, float]
) -> float:
    """The time that the slowest of the links in `mbps` needs for a vector of this size."""
    loads = {peer: traffic(len(contributors), peer in contributors, fractions.get(peer, 0.0)) for peer in mbps}
    return max(megabits * load / mbps[peer] for peer, load in loads.items())
