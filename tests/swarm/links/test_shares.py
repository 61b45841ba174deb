import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from averager import limits
from averager.swarm.links.shares import Candidate, assign_shares, chunk_values, water_fill
from averager.wire.vector import BLOCK, LARGEST_CHUNK

GRID = 24


@st.composite
def swarms(draw, most_candidates):
    """How many peers contribute, and those that could reduce. Some contributors may be outbound-only."""
    lines = draw(st.lists(st.tuples(st.floats(1, 10_000), st.booleans()), min_size=1, max_size=most_candidates))
    candidates = [Candidate(f"p{index}", speed, contributes) for index, (speed, contributes) in enumerate(lines)]
    return max(2, sum(c.contributes for c in candidates) + draw(st.integers(0, 3))), candidates


def slowest_link_seconds(contributors, candidates, fractions):
    traffic = (
        1 + (contributors - 2) * fraction if candidate.contributes else contributors * fraction
        for candidate, fraction in zip(candidates, fractions, strict=True)
    )
    return max(vectors / candidate.mbps for vectors, candidate in zip(traffic, candidates, strict=True))


def every_split(parts):
    for cuts in itertools.combinations_with_replacement(range(GRID + 1), parts - 1):
        yield [(stop - start) / GRID for start, stop in itertools.pairwise([0, *cuts, GRID])]


@given(swarms(most_candidates=3))
def test_no_split_on_a_grid_beats_water_filling(swarm):
    fractions = list(water_fill(*swarm).values())
    naive = min(slowest_link_seconds(*swarm, split) for split in every_split(len(fractions)))

    assert min(fractions) >= 0
    assert sum(fractions) == pytest.approx(1)
    assert slowest_link_seconds(*swarm, fractions) <= naive * (1 + 1e-9)


@given(swarms(most_candidates=40), st.integers(1, 2**22))
def test_shares_tile_the_vector_in_whole_blocks(swarm, blocks):
    shares = assign_shares(blocks * BLOCK, *swarm)

    assert [0, *(share.stop for share in shares)] == [*(share.start for share in shares), blocks * BLOCK]
    assert all(share.start < share.stop and share.stop % BLOCK == 0 for share in shares)
    assert len({share.peer for share in shares}) == len(shares) <= limits.REDUCERS
    assert chunk_values(shares, swarm[0], 1) % BLOCK == 0
    assert 0 < chunk_values(shares, swarm[0], 1) <= LARGEST_CHUNK


@pytest.mark.parametrize("contributors", [1, 2])
def test_one_or_two_contributors_need_no_helper_however_fast(contributors):
    own = [Candidate(f"p{index}", 10.0**index, contributes=True) for index in range(contributors)]
    fractions = water_fill(contributors, [Candidate("helper", 1e6, contributes=False), *own])
    assert list(fractions.values()) == [0, *contributors * [1 / contributors]]


def test_two_outbound_only_contributors_use_helpers_by_their_speed():
    helpers = [Candidate("slow", 100, contributes=False), Candidate("fast", 300, contributes=False)]
    assert water_fill(2, helpers) == pytest.approx({"slow": 0.25, "fast": 0.75})


def test_a_small_vector_goes_through_the_fastest_peer_alone():
    candidates = [Candidate(peer, speed, contributes=True) for peer, speed in zip("abc", [90, 100, 80], strict=True)]
    assert [share.peer for share in assign_shares(4 * BLOCK, 3, candidates)] == ["b"]


def test_an_empty_vector_has_no_shares():
    assert assign_shares(0, 2, [Candidate("a", 1, contributes=True)]) == []
