"""Peers on separate test hosts, with links that are cut, blocked, slow or one-way."""

import itertools
import signal

import pytest

from averager.config.settings import DEFAULT_SILENCE_SECONDS
from benchmarks.chaos.processes import until
from tests.faults import traps
from tests.faults.fleet import BRIEF, agreed, average, begin, meet, names, outcome, outlast_silence


@pytest.mark.parametrize("role", ["leader", "follower"])
def test_survivors_of_a_cut_finish_the_same_call_and_the_reconnected_peer_rejoins(network, fleet, role):
    fleet.silence = BRIEF
    survivors = fleet.swarm(3, network(3))
    victim = survivors.pop(0 if role == "leader" else 1)
    victim.ask(traps.arm_cut, traps.mid_both_ways, victim.place.host)
    victim.begin()

    result = average(survivors)

    assert result.trainers == names(survivors)
    assert result.attempts > 1
    until(lambda: victim.leader == victim.name and victim.company == [victim.name], "the victim to go on alone")
    victim.place.host.reconnect()
    meet([victim, *survivors])
    assert agreed([average(survivors), outcome(victim, 0)]).trainers == names([victim, *survivors])


@pytest.mark.parametrize("role", ["leader", "follower", "follower behind NAT"])
def test_a_peer_whose_address_changes_in_mid_round_costs_one_silence_limit(network, fleet, role):
    fleet.silence = BRIEF
    hosts = network(3)
    if role == "follower behind NAT":
        hosts[1].make_undialable()
    swarm = fleet.swarm(3, hosts, min_trainers=3)
    average(swarm)  # so that it has connections to lose
    victim = swarm[0 if role == "leader" else 1]
    victim.ask(traps.arm_move, traps.ready, victim.place.host)

    result = average(swarm, timeout=25)  # gRPC itself gives up on a dead connection only after 30 s

    assert result.attempts > 1
    leader = next(trainer for trainer in swarm if trainer.name == victim.leader)
    since_its_return = leader.log.rpartition(f"Joined: peer {victim.name!r}")[2]
    assert f"the link to peer {victim.name!r}" not in since_its_return, "it got a share at its old address"


def test_each_side_of_a_partition_goes_on_and_they_heal_into_one_swarm(network, fleet):
    fleet.silence = BRIEF
    hosts = network(4)
    swarm = fleet.swarm(4, hosts)
    across = list(itertools.product(hosts[:2], hosts[2:]))
    for one, other in across:
        one.block(other)

    for side in (swarm[:2], swarm[2:]):
        meet(side)
        assert average(side).trainers == names(side)

    for one, other in across:
        one.unblock(other)
    meet(swarm)
    assert average(swarm).trainers == names(swarm)


def test_peers_behind_nat_become_outbound_only_and_need_one_reachable_peer(network, fleet):
    fleet.silence = BRIEF
    hosts = network(3)
    for host in hosts[1:]:
        host.make_undialable()
    reachable, *notebooks = swarm = fleet.swarm(3, hosts)

    assert average(swarm).trainers == names(swarm)
    for notebook in notebooks:
        until(lambda notebook=notebook: notebook.address is None, "a notebook to withdraw its address")
        assert f"outbound-only: the leader cannot dial it at {notebook.place.host.ip}:" in notebook.log

    reachable.kill()

    for notebook in notebooks:
        until(lambda notebook=notebook: "one reachable peer" in str(notebook.status), "a notebook to give up")
    assert all("a swarm needs one reachable peer" in stranded.error for stranded in begin(notebooks, timeout=0)())


def test_a_peer_behind_nat_that_started_first_yields_to_the_reachable_one(network, fleet):
    fleet.silence = BRIEF
    home, lab = network(2)
    home.make_undialable()
    notebook = fleet.trainer("ada", home, join=f"{lab.ip}:7700")
    until(lambda: notebook.leader == "ada", "the notebook to lead itself")

    swarm = [notebook, fleet.trainer("bob", lab, listen="0.0.0.0:7700")]

    assert average(swarm).trainers == names(swarm)
    assert notebook.leader == "bob"


def test_two_peers_that_cannot_reach_each_other_do_not_stop_the_run(network, fleet):
    fleet.silence = BRIEF
    hosts = network(3)
    swarm = fleet.swarm(3, hosts)
    hosts[1].block(hosts[2])

    result = average(swarm)

    assert result.trainers == names(swarm)
    assert result.attempts > 1
    assert "the link to peer" in swarm[0].log


def test_a_peer_that_cannot_reach_the_leader_says_so_and_does_not_stop_the_run(network, fleet):
    fleet.silence = BRIEF
    hosts = network(3)
    *others, stranded = swarm = fleet.swarm(3, hosts)
    hosts[2].block(hosts[0])

    assert average(others).trainers == names(others)
    until(lambda: "cannot reach the leader, peer 'ada'" in str(stranded.status), "cy to say what is wrong")

    hosts[2].unblock(hosts[0])
    meet(swarm)


def test_a_crawling_link_sits_out_and_is_told_why(network, fleet):
    fleet.silence = DEFAULT_SILENCE_SECONDS
    hosts = network(3)
    *others, crawler = fleet.swarm(3, hosts, patience=10)
    hosts[2].shape(0.5)
    crawler.begin(values=2**20)

    result = average(others, values=2**20)

    assert result.trainers == names(others)
    until(lambda: "its link would have held up a round" in str(crawler.status), "the crawler to be told")
    assert "Lost:" not in others[0].log


def test_nobody_is_taken_for_dead_on_a_saturated_link(network, fleet):
    fleet.silence = DEFAULT_SILENCE_SECONDS
    hosts = network(3)
    swarm = fleet.swarm(3, hosts)
    for host in hosts:
        host.shape(5)

    outlast_silence(swarm, values=750_000)  # One round keeps every link full for longer than the limit.


def test_nobody_is_taken_for_dead_or_unreachable_at_a_long_round_trip(network, fleet):
    fleet.silence = DEFAULT_SILENCE_SECONDS
    swarm = fleet.swarm(3, network(3, round_trip_ms=200))

    outlast_silence(swarm)

    assert not any("outbound-only" in trainer.log for trainer in swarm)


def test_default_and_wildcard_addresses_can_be_dialled_from_other_hosts(network, fleet):
    hosts = network(3)
    server = fleet.server("0.0.0.0:7700", host=hosts[0])
    assert f'join="{hosts[0].ip}:7700"' in server.log
    ada = fleet.trainer("ada", hosts[1], join=hosts[0].ip)
    bob = fleet.trainer("bob", hosts[2], join=ada.address, listen="0.0.0.0:0")
    assert [trainer.address.rpartition(":")[0] for trainer in (ada, bob)] == [hosts[1].ip, hosts[2].ip]
    meet([ada, bob])

    server.signal(signal.SIGTERM)
    until(lambda: server.exit_code == 0, "the server to end")

    assert average([ada, bob]).trainers == ["ada", "bob"]
