"""Shares on modelled links: a round takes as long as its slowest link, give or take some noise."""

import itertools
import statistics
from random import Random

import pytest

from averager.swarm.links.evidence import Evidence
from averager.swarm.links.shares import Candidate, assign_shares
from averager.swarm.links.speeds import Speeds
from averager.v1 import swarm_pb2 as pb
from averager.v1.tensor_pb2 import DTYPE_FLOAT32

VALUES = 3_200_000
MEGABITS = VALUES * 32e-6


class Links:
    """Peers whose names begin with "h" are helpers, without trainers. Those with "k" have only a keeper."""

    def __init__(self, hints=(), noise=0.02, seed=0, **mbps):
        self.mbps, self.speeds = mbps, Speeds()
        self.shares = {}
        self._hints, self._noise, self._random, self._now = dict(hints), noise, Random(seed), 0.0

    def rounds(self, count):
        """Their times, in units of what one vector takes at 1 Mbit/s."""
        return [self._round() / MEGABITS for _ in range(count)]

    def _round(self):
        trainers = [peer for peer in self.mbps if not peer.startswith("h")]
        peers = [pb.PeerInfo(id=peer, bandwidth_mbps=self._hints.get(peer, 0)) for peer in self.mbps]
        candidates = [Candidate(peer, mbps, peer in trainers) for peer, mbps in self.speeds.assumed_mbps(peers).items()]
        plan = pb.Plan(
            contributions=[pb.Contribution(peer=peer, is_keeper=peer.startswith("k")) for peer in trainers],
            shares=assign_shares(VALUES, len(trainers), candidates),
            result_dtype=DTYPE_FLOAT32,
        )
        self.shares = {share.peer: (share.stop - share.start) / VALUES for share in plan.shares}
        lanes = [(sender, reducer) for sender, reducer in itertools.product(trainers, self.shares) if sender != reducer]
        busy = {
            peer: sum(MEGABITS * self.shares[lane[1]] for lane in lanes if peer in lane) / mbps * self._jitter()
            for peer, mbps in self.mbps.items()
        }
        flows = {reducer: [] for reducer in self.shares}
        for sender, reducer in (lane for lane in lanes if not lane[0].startswith("k")):
            waited = max(busy[sender], busy[reducer])
            flows[reducer].append(pb.Flow(sender=sender, fraction=1, seconds=waited, is_upload=True))
        seconds = max(busy.values())
        self.speeds.observe(Evidence.of(plan, frozenset(self.mbps), flows, self._now, self._now + seconds, self._hints))
        self._now += seconds + 1
        return seconds

    def _jitter(self):
        return 1 + self._random.expovariate(1 / self._noise)


def near(time):
    return pytest.approx(time, rel=0.1)


def test_a_slow_link_is_found_without_hints():
    links = Links(a=1000, b=100, c=100, d=20)
    times = links.rounds(200)

    assert times[0] == near(1.5 / 20)
    assert max(times[3:60]) < 1.2 / 20
    assert sum(time > 1.2 / 20 for time in times[60:]) <= 3  # a rare trial
    assert "d" not in links.shares
    assert links.speeds.measured_mbps("d") == near(20)
    assert links.speeds.saturated == {"d"}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("noise", [0.01, 0.04])
def test_noise_moves_no_share_on_equal_links(seed, noise):
    links, equal = Links(a=100, b=100, c=100, d=100, noise=noise, seed=seed), 0
    for _ in range(500):
        links.rounds(1)
        equal += links.shares == pytest.approx(dict.fromkeys("abcd", 0.25), abs=0.002)
    assert equal >= 480  # the rest are trials


def test_shares_follow_a_link_that_slows_down_and_recovers():
    links = Links(a=100, b=100, c=100, d=100)
    links.rounds(100)

    links.mbps["d"] = 10
    assert statistics.median(links.rounds(9)[4:]) == near(1 / 10)
    links.rounds(100)

    links.mbps["d"] = 100
    assert statistics.median(links.rounds(9)[4:]) == near(1.5 / 100)
    assert links.shares["d"] > 0.15


def test_a_slow_link_is_found_though_no_two_rounds_take_the_same_time():
    links = Links(a=100, b=100, c=100, d=20)
    for mbps in 20, 14, 20, 14, 20:
        links.mbps["d"] = mbps
        links.rounds(1)
    assert links.shares.get("d", 0) < 0.05


def test_a_fast_helper_comes_to_reduce_everything_and_gives_it_back_when_it_slows():
    links = Links(a=20, b=20, c=20, d=20, helper=1000)
    assert statistics.median(links.rounds(10)[5:]) == near(1 / 20)

    links.mbps["helper"] = 5
    assert statistics.median(links.rounds(15)[10:]) == near(1.45 / 20)


def test_one_fast_trainer_is_found_in_time():
    links = Links(a=100, b=100, c=1000, d=100)
    assert statistics.median(links.rounds(45)[40:]) == near(1 / 100)


def test_a_helper_that_was_too_slow_for_a_share_gets_another_chance():
    links = Links(a=100, b=100, c=100, d=100, helper=1)
    assert statistics.median(links.rounds(40)[15:]) == near(1.5 / 100)

    links.mbps["helper"] = 1000
    assert statistics.median(links.rounds(400)[-20:]) == near(1 / 100)


def test_a_true_hint_saves_the_first_rounds():
    links = Links(a=100, b=100, c=100, d=20, hints={"d": 20})
    assert max(links.rounds(20)) == near(1 / 20)


@pytest.mark.parametrize("hint", [1, 10_000])
def test_a_false_hint_is_outgrown(hint):
    links = Links(a=100, b=100, c=100, d=100, hints={"d": hint})
    assert statistics.median(links.rounds(30)[15:]) == near(1.5 / 100)


def test_a_keepers_fast_server_is_not_taken_to_be_like_the_trainers():
    """A levelling probe would hold unless it clearly slowed the round, and trainers would then upload more."""
    links, probes = Links(hints={"a": 100, "b": 100, "k": 1000}, a=100, b=100, k=1000), []
    for _ in range(200):
        links.rounds(1)
        probes.append(links.speeds._probe)

    assert not any(probe.is_levelling for probe in probes if probe)
    assert 0 < sum(probe is not None for probe in probes[100:]) <= 5
    assert links.shares == {"k": 1}


def test_senders_whose_links_are_as_full_as_their_hints_say_are_seldom_probed():
    links = Links(hints={"a": 100, "b": 100, "k": 1000}, a=100, b=100, k=1000)
    assert max(links.rounds(60)) < 1.15 / 100


def test_senders_that_understate_their_links_still_come_to_help_a_slow_server():
    links = Links(hints={"a": 100, "b": 100, "k": 1000}, a=1000, b=1000, k=200)
    assert statistics.median(links.rounds(150)[-20:]) == near(1 / 200)
