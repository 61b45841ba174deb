"""Leaders that die, stall, or meet another."""

import pytest

from averager.swarm.effects import HangUp
from averager.v1 import swarm_pb2 as pb
from tests.simulation.trainer import Habits
from tests.swarm.scenes import average, finish, reason, start_swarm


def is_staged(trainer):
    return any(held.progress.stage == pb.STAGE_STAGED for held in trainer.peer.member._held)


def test_a_round_that_all_survivors_staged_outlives_its_leader(world):
    a, b, c = start_swarm(world, "abc")
    _, *calls = a.average(), b.average(), c.average()
    world.expect("b and c to stage", lambda: is_staged(b) and is_staged(c), within=1)
    world.kill(a.machine)

    finish(world, *calls, within=2)
    assert [call.names for call in calls] == 2 * [["a", "b", "c"]]


def test_a_round_that_its_leader_left_unfinished_is_redone_in_the_same_call(world):
    a, b, c = start_swarm(world, "abc")
    world.at_next("plan", world.kill)
    a.average()

    assert [call.names for call in average(world, b, c, within=2)] == 2 * [["b", "c"]]
    assert not world.is_up(a.machine)


def test_a_death_between_the_phases_does_not_repeat_the_first(world):
    a, b, c = start_swarm(world, "abc", rank=4)
    *calls, dying = a.average(), b.average(), c.average()
    world.expect("the P phase", lambda: dying.basis, within=1)
    world.kill(c.machine)

    finish(world, *calls, within=1)
    assert [(call.names, call.basis) for call in calls] == 2 * [(["a", "b"], dying.basis)]


def test_a_leader_that_stalled_follows_its_successor(world):
    a, b, c = start_swarm(world, "abc")
    world.freeze(a.machine)
    assert average(world, b, c, within=9)[0].names == ["b", "c"]
    (successor,) = set(world.leaders()) - {a.machine}

    world.thaw(a.machine)
    world.expect("one swarm", world.is_one_swarm, within=1)
    assert world.leaders() == [successor]
    assert "checks whether it still leads" in world.transcript


def test_a_short_stall_of_the_leader_costs_nobody_its_place(world):
    a, b, c = start_swarm(world, "abc")
    world.guarantees.forbids_write_offs = True
    world.freeze(a.machine)
    world.run(4)
    world.thaw(a.machine)

    assert average(world, a, b, c, within=2)[0].names == ["a", "b", "c"]


def test_both_sides_of_a_partition_go_on_and_then_become_one(world):
    a, b, c, d = start_swarm(world, "abcd")
    world.isolate(c.machine, d.machine)
    calls = average(world, a, b, c, d, within=9)
    assert [call.names for call in calls] == [["a", "b"], ["a", "b"], ["c", "d"], ["c", "d"]]

    world.mend()
    world.expect("one swarm", world.is_one_swarm, within=5)
    assert average(world, a, b, c, d)[0].names == ["a", "b", "c", "d"]


def test_a_quorum_above_half_lets_only_one_side_go_on(world):
    a, b, c, d, e = start_swarm(world, "abcde", min_trainers=3)
    world.isolate(a.machine, b.machine)
    stuck = a.average(), b.average()
    assert average(world, c, d, e, within=9)[0].names == ["c", "d", "e"]

    world.run(30)
    assert [call.ended_at for call in stuck] == [None, None]


def test_a_peer_that_only_the_leader_cannot_hear_takes_part_through_a_tunnel(world):
    a, b, c = start_swarm(world, "abc", min_trainers=3)
    world.cut([a.machine], [c.machine])
    calls = a.average(), b.average(), c.average()
    world.run(6)
    assert "cannot reach the leader, peer 'a' at a:7700, which peer 'b' at b:7700 hears" in reason(c)

    finish(world, *calls, within=20)
    assert [call.names for call in calls] == 3 * [["a", "b", "c"]]
    assert world.leaders() == [a.machine]


def test_a_tunnel_moves_when_its_carrier_dies(world):
    a, b, c, d = start_swarm(world, "abcd", min_trainers=3)
    world.cut([a.machine], [d.machine])
    world.run(12)
    carrier, other = (b, c) if d.peer.node.role.address == "b:7700" else (c, b)
    world.kill(carrier.machine)

    assert len(average(world, a, other, d, within=20)[0].names) == 3


def test_a_leader_hangs_up_on_a_peer_that_takes_it_for_a_carrier(world):
    a, _ = start_swarm(world, "ab")
    node, hello = (
        a.peer.node,
        pb.Hello(peer=pb.PeerInfo(id="late", name="late", address="late:7700"), wants_tunnel=True),
    )

    node.on_notice(99, pb.Notice(hello=hello))

    assert HangUp(99) in node.update()
    assert "late" not in node.peers.roster


def test_a_timeout_after_an_abort_admits_that_the_other_side_may_have_counted_it(world):
    a, b = start_swarm(world, "ab", shape=(16, 16))  # a reduces it all, and so stages first
    theirs, ours = a.average(), b.average()
    world.expect("a to stage", lambda: is_staged(a), within=1)
    world.isolate(b.machine)
    world.run(10)
    b.time_out(ours)

    assert "b       Round 1 of run 'default' starts again" in world.transcript
    assert theirs.names == ["a", "b"]
    assert ours.maybe_counted


def test_a_contribution_that_was_counted_while_away_goes_again_with_weight_zero(world):
    a, b = start_swarm(world, "ab", shape=(16, 16))
    first, away = a.average(), b.average()
    world.expect("a to stage", lambda: is_staged(a), within=1)
    world.isolate(b.machine)
    world.run(10)
    world.mend()

    second, _ = finish(world, a.average(), away, within=5)
    assert (first.names, second.names, away.names) == (["a", "b"], ["a"], ["a"])


@pytest.mark.parametrize("order", ["abc", "cba"])
def test_the_order_of_starting_does_not_matter(world, order):
    machines = {name: world.add(name, join="a") for name in "abc"}
    for name in order:
        world.start(machines[name])
        world.run(3)
    world.expect("one swarm", world.is_one_swarm, within=2)


def test_trainers_outlive_their_server(world):
    server = world.add("s", standalone=True, habits=2 * [Habits(compute_seconds=None)])
    world.start(server)
    one, other = world.trainers_on(server)
    average(world, one, other)
    waiting = one.average()
    world.kill(server)
    world.run(3)
    world.start(server)

    finish(world, waiting, other.average(), within=1)
    assert (waiting.plan.round, waiting.names) == (2, ["s", "s-2"])


def test_a_peer_that_was_found_unreachable_follows_a_new_leader_that_greets_it(world):
    a, server = world.add("a"), world.add("s", join="a", standalone=True)
    world.at_next("hello", lambda _: setattr(a, "dialable", False))
    for machine in server, a:
        world.start(machine)
        world.run(8)
    assert world.node_on(a).peers.me.reachability == pb.REACHABILITY_OUTBOUND_ONLY

    world.kill(server)
    a.dialable = True
    world.start(server)
    world.expect("one swarm", world.is_one_swarm, within=2)
