import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from averager.errors import ProtocolError
from averager.wire import pb
from averager.wire.changes import (
    RecentPlans,
    changed_peers,
    changed_plan,
    expected_contributions,
    in_summing_order,
    plan_change,
    roster_change,
)


def plan_of(lines, round_number=1, reducers="a"):
    shares = [pb.Share(peer=peer, start=256 * place, stop=256 * place + 256) for place, peer in enumerate(reducers)]
    return pb.Plan(round=round_number, contributions=in_summing_order(lines), shares=shares)


few = st.sampled_from
lines = st.builds(
    pb.Contribution,
    trainer=few("abcdef"),
    name=few("xy"),
    peer=few("pq"),
    serial=few([0, 1, 2, 3, 2**62]),
    weight=few([0, 1, 0.1]),
    failures=few([0, 1]),
    is_keeper=st.booleans(),
)
plans = st.builds(plan_of, st.lists(lines, unique_by=lambda line: line.trainer), few([1, 2]), few(["a", "ab", ""]))
peers = st.lists(st.builds(pb.PeerInfo, id=few("abcde"), address=few(["", "x:1"])), unique_by=lambda peer: peer.id)


@given(plans, plans)
def test_a_follower_rebuilds_exactly_the_plan_that_the_leader_made(old, new):
    before = old.SerializeToString(), new.SerializeToString()
    assert changed_plan(old, pb.PlanChange.FromString(plan_change(old, new).SerializeToString())) == new
    assert (old.SerializeToString(), new.SerializeToString()) == before


@given(peers, peers)
def test_and_the_roster(old, new):
    change = roster_change(pb.Roster(peers=old), pb.Roster(peers=new))
    assert {peer.id: peer for peer in changed_peers(old, change)} == {peer.id: peer for peer in new}
    assert not any(peer in old for peer in change.roster.peers)


def crowd(size):
    return plan_of(pb.Contribution(trainer=f"t{n}", name=f"t{n}", peer=f"p{n}", serial=n + 1) for n in range(size))


def test_the_next_round_of_the_same_trainers_costs_the_same_for_any_number():
    sizes = {plan_change(old, plan_of(expected_contributions(old, 2), 2)).ByteSize() for old in map(crowd, (2, 1000))}
    assert sizes == {4}


def packed(**changes):
    return zlib.compress(pb.ContributionChanges(**changes).SerializeToString())


@pytest.mark.parametrize(
    ("contributions", "cause"),
    [
        (packed(dropped=[3]), "does not fit"),
        (packed(amended=[2, 1], amounts=[{}, {}]), "does not fit"),
        (packed(amended=[0]), "does not fit"),
        (packed(added=[{}] * 4097), "the limit is 4,096"),
        (b"not zlib", "cannot be read"),
        (packed(dropped=[0])[:-6], "cannot be"),
        (zlib.compress(pb.ContributionChanges(dropped=[0]).SerializeToString() * 2**22), "cannot be"),
    ],
    ids=["dropped", "amended", "no amounts", "too many", "garbage", "cut short", "too long"],
)
def test_a_malformed_change_is_refused(contributions, cause):
    with pytest.raises(ProtocolError, match=cause):
        changed_plan(crowd(3), pb.PlanChange(contributions=contributions))


def test_a_change_of_an_unknown_plan_is_refused():
    with pytest.raises(ProtocolError, match="not known"):
        changed_plan(None, pb.PlanChange())


def test_a_stream_remembers_the_plans_of_the_16_keys_that_it_carried_last():
    recent, plans = RecentPlans(), [pb.Plan(key=str(number)) for number in range(17)]
    for plan in *plans[:16], plans[0], plans[16]:
        recent.add(plan)
    assert [plan.key for plan in plans if recent.before(plan) is None] == ["1"]
