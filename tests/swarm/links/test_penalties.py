"""Links that are closed, broken or slow."""

from averager.v1 import swarm_pb2 as pb
from tests.swarm.scenes import average, finish, reason, reducers, start_swarm


def test_a_peer_that_cannot_be_dialled_becomes_outbound_only_until_it_can(world):
    a, b, c = start_swarm(world, "abc", links={"c": {"dialable": False}})
    world.run(3)
    call, *_ = average(world, a, b, c)
    assert c.peer.node.peers.me.reachability == pb.REACHABILITY_OUTBOUND_ONLY
    assert "This peer is outbound-only: the leader cannot dial it at c:7700" in world.transcript
    assert (call.names, reducers(world, call)) == (["a", "b", "c"], ["a", "b"])

    c.machine.dialable = True
    world.run(5)
    assert reducers(world, average(world, a, b, c)[0]) == ["a", "b", "c"]


def test_one_reachable_peer_is_enough(world):
    trainers = start_swarm(world, "abc", links={name: {"dialable": False} for name in "bc"})
    call, *_ = average(world, *trainers)
    assert (call.names, reducers(world, call)) == (["a", "b", "c"], ["a"])


def test_a_reducer_that_one_peer_cannot_reach_loses_its_share(world):
    a, b, c, d = start_swarm(world, "abcd")
    world.network.firewalls.add((d.machine, c.machine))
    call, *_ = average(world, a, b, c, d, within=7)

    assert (call.names, reducers(world, call)) == (["a", "b", "c", "d"], ["a", "b", "d"])
    assert "the link to peer 'c' at c:7700 failed" in world.transcript


def test_a_peer_that_cannot_reach_two_reducers_sits_out_and_then_returns(world):
    a, b, c, d = start_swarm(world, "abcd")
    world.network.firewalls |= {(d.machine, b.machine), (d.machine, c.machine)}
    benched = d.average()
    call, *_ = average(world, a, b, c, within=13)
    assert call.names == ["a", "b", "c"]
    assert "peer 'd' at d:7700 sits out for 15 s, because it cannot reach" in reason(d)

    world.network.firewalls.clear()
    world.run(15)
    finish(world, benched, a.average(), b.average(), c.average(), within=1)
    assert benched.names == ["a", "b", "c", "d"]


def test_a_crawling_peer_sits_out_but_does_not_starve(world):
    a, _, _, crawler = start_swarm(world, "abcd", links={"d": {"transfer_seconds": 80}}, compute_seconds=3)
    world.expect("a round without the crawler", lambda: a.results, within=9)
    assert a.results[0].names == ["a", "b", "c"]
    assert "sits out for 15 s, because its link would have held up a round" in reason(crawler)

    world.expect("a round with the crawler", lambda: crawler.results, within=200)
    assert len(a.results) > 20


def test_a_crawling_peer_that_the_run_needs_is_waited_for(world):
    a, b = start_swarm(world, "ab", links={"b": {"transfer_seconds": 80}})
    call, _ = average(world, a, b, within=42)
    assert [(c.name, c.failures) for c in call.plan.contributions] == [("a", 0), ("b", 0)]
