"""A trainer that was away while the others finished learns that its run has ended."""

import pytest

from averager.v1 import swarm_pb2 as pb
from tests.simulation.trainer import Habits
from tests.swarm.scenes import average, finish, reason, start_swarm


def start_with_server(world):
    """A standalone peer leads."""
    world.start(world.add("server", habits=[], standalone=True))
    machines = [world.add(name, join=["server"], habits=[Habits(compute_seconds=None)]) for name in "abc"]
    for machine in machines:
        world.start(machine)
    world.run(1)
    return world.trainers_on(*machines)


def finish_without(world, absent, trainers, *, end, after=8):
    others = [trainer for trainer in trainers if trainer is not absent]
    average(world, *trainers)
    world.freeze(absent.machine)
    for trainer, seconds in zip(others, (after, 10 - after), strict=True):
        world.run(seconds)
        end(trainer.machine)
    world.run(6)
    world.thaw(absent.machine)


@pytest.mark.parametrize("after", [1, 8], ids=["before it is missed", "after it is missed"])
@pytest.mark.parametrize("index", [0, 2], ids=["leader", "follower"])
def test_a_trainer_wakes_to_find_that_every_other_peer_has_exited(world, index, after):
    trainers = start_swarm(world, "abc")
    finish_without(world, trainers[index], trainers, end=world.close, after=after)

    assert average(world, trainers[index], within=12)[0].refusal.fault == pb.FAULT_RUN_ENDED


def test_so_does_an_outbound_only_one(world):
    trainers = start_swarm(world, "abc", links={"c": {"outbound_only": True}})
    finish_without(world, trainers[2], trainers, end=world.close)

    assert average(world, trainers[2], within=12)[0].refusal.fault == pb.FAULT_RUN_ENDED


def test_so_does_an_outbound_only_one_that_holds_an_attempt_which_no_leader_will_judge(world):
    a, b = start_swarm(world, "ab", {"b": {"outbound_only": True}})
    _, call = a.average(), b.average()
    world.expect("b to hold the attempt", lambda: not b.peer.member.is_idle, within=1)
    world.freeze(b.machine)
    world.cut([a.machine], [b.machine], one_way=True)
    world.run(8)
    world.kill(a.machine)
    world.mend()
    world.thaw(b.machine)

    assert finish(world, call, within=12)[0].refusal.fault == pb.FAULT_RUN_ENDED


def test_so_does_a_leader_that_had_not_yet_found_a_peer_to_be_outbound_only(world):
    trainers = start_swarm(world, "abc", {"b": {"dialable": False}})
    finish_without(world, trainers[0], trainers, end=world.close)

    assert average(world, trainers[0], within=18)[0].refusal.fault == pb.FAULT_RUN_ENDED


def test_a_trainer_that_wakes_behind_a_cut_link_waits_for_the_others(world):
    a, b, c = start_swarm(world, "abc")
    world.freeze(c.machine)
    world.isolate(c.machine)
    world.run(12)
    world.thaw(c.machine)
    call = c.average()
    world.run(60)
    world.mend()
    world.expect("one swarm", world.is_one_swarm, within=60)

    assert finish(world, call, a.average(), b.average(), within=1)[0].names == ["a", "b", "c"]


def test_a_leader_that_outlasts_the_run_says_who_left_last(world):
    trainers = start_with_server(world)
    finish_without(world, trainers[2], trainers, end=world.close)

    (call,) = average(world, trainers[2], within=12)
    assert call.refusal.fault == pb.FAULT_RUN_ENDED
    assert "trainer 'b' left" in call.refusal.reason


def test_it_does_not_take_crashes_for_the_end(world):
    trainers = start_with_server(world)
    finish_without(world, trainers[2], trainers, end=world.kill)
    trainers[2].average()
    world.run(60)

    assert reason(trainers[2]).startswith("run 'default' needs 2 trainers")


def test_the_end_of_a_run_does_not_end_a_later_one_of_its_name(world):
    trainers = start_with_server(world)
    for trainer in trainers:
        world.close(trainer.machine)
    world.run(1)
    world.start(machine := trainers[0].machine)
    world.run(1)
    world.freeze(machine)
    world.run(12)
    world.thaw(machine)
    (newcomer,) = world.trainers_on(machine)
    newcomer.average()
    world.run(60)

    assert reason(newcomer).startswith("run 'default' needs 2 trainers")


def test_a_later_run_of_the_same_name_inherits_no_aborted_attempt(world):
    """Its first round would count as a retry, and wait for nobody."""
    trainers = start_with_server(world)
    calls = [trainer.average() for trainer in trainers]
    world.expect("a plan", lambda: not trainers[0].peer.member.is_idle, within=1)
    for trainer, call in zip(trainers, calls, strict=True):
        trainer.time_out(call)
    world.run(1)
    assert "was aborted" in str(world.node_on(world.leaders()[0]).outbox.failures)
    machines = [trainer.machine for trainer in trainers]
    for act in world.close, world.start:
        for machine in machines:
            act(machine)
        world.run(1)

    assert not world.node_on(world.leaders()[0]).role._attempts._aborted
    a, b, _ = world.trainers_on(*machines)
    a.average(), b.average()
    world.run(1)
    assert reason(a) == "waiting up to 10 s for 'c' to call average"


def test_the_manifests_that_explained_a_mismatch_go_with_their_run(world):
    a, b, c = trainers = start_with_server(world)
    c.habits.shape = (512, 1024)
    average(world, a, b, c)
    manifests = world.node_on(world.leaders()[0]).role._mismatches._whole
    assert len(manifests) == 2

    for trainer in trainers:
        world.close(trainer.machine)
    world.run(1)
    assert not manifests
