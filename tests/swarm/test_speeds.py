import pytest

from averager.swarm.speeds import Speeds
from averager.v1 import swarm_pb2 as pb
from averager.v1.tensor_pb2 import DTYPE_FLOAT32

VALUES = 3_000_000
PLAN = pb.Plan(
    contributions=[pb.Contribution(peer=peer) for peer in "abc"],
    shares=[pb.Share(peer="a", start=0, stop=VALUES // 2), pb.Share(peer="b", start=VALUES // 2, stop=VALUES)],
    result_dtype=DTYPE_FLOAT32,
)


def uploads(**seconds):
    return [pb.Flow(sender=peer, fraction=1, seconds=waited, is_upload=True) for peer, waited in seconds.items()]


def test_only_the_link_that_everyone_waited_for_is_saturated():
    speeds = Speeds()
    speeds.observe(PLAN, {"a": uploads(b=0.1, c=7.5), "b": uploads(a=0.2, c=7.9)}, seconds=8, now=8)

    assert {peer: speed.is_saturated for peer, speed in speeds.by_peer.items()} == {"a": False, "b": False, "c": True}
    assert speeds.by_peer["c"].mbps == pytest.approx(12)  # 96 Mbit in 8 s
    assert speeds.by_peer["a"].mbps == pytest.approx(18)  # and half as much again for its share


def test_a_lower_bound_gives_way_to_a_higher_one_or_to_age():
    speeds = Speeds()
    for seconds, now, mbps in (4, 0, 24), (8, 10, 24), (2, 20, 48), (8, 100, 12):
        speeds.observe(PLAN, {}, seconds, now)
        assert speeds.by_peer["c"].mbps == pytest.approx(mbps)
