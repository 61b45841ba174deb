"""Resets and rollbacks on their way through a swarm."""

import pytest

from averager.wire import pb
from averager.wire.features import KEEPER
from tests.simulation.peer import SIGNED
from tests.swarm.scenes import average, history, reason, start_swarm


def start(world, names):
    return start_swarm(world, names, {name: {"features": [KEEPER]} for name in names})


def direct(world, machine, *, signature=SIGNED, **fields):
    directive = pb.Directive(run="default", **fields)
    signed = pb.SignedDirective(directive=directive.SerializeToString(), signature=signature)
    world.setups[machine].peer.act(world.node_on(machine).on_greeting, pb.Greeting(directives=[signed]))
    return directive


def known(world):
    world.run(0.2)
    return [world.node_on(m).directives.by_run.get("default") for m in world.machines if world.is_up(m)]


@pytest.mark.parametrize("told", [0, 2], ids=["leader", "follower"])
def test_one_peer_tells_all(world, told):
    start(world, "abc")
    directive = direct(world, world.machines[told], era=1)

    assert known(world) == [directive] * 3


def test_a_forged_one_is_refused(world):
    a, _ = start(world, "ab")
    genuine = direct(world, a.machine, era=1)
    direct(world, a.machine, era=2, signature=b"by a volunteer")

    assert known(world) == [genuine] * 2


def test_an_era_only_rises(world):
    a, b = start(world, "ab")
    later = direct(world, a.machine, era=2)
    for trainer in a, b:
        direct(world, trainer.machine, era=1, rollback_step=5)

    assert known(world) == [later] * 2


def test_all_settle_on_one_of_two_that_have_the_same_era(world):
    _, b, c = start(world, "abc")
    given = [direct(world, b.machine, era=1, rollback_step=3), direct(world, c.machine, era=1, rollback_step=4)]

    assert known(world) in [[directive] * 3 for directive in given]


def test_it_outlasts_every_peer_that_was_there(world):
    start(world, "ab")
    first, second = world.machines
    directive = direct(world, first, era=1)
    for machine in first, second, first:
        world.run(0.2)
        world.kill(machine)
        world.expect("a leader", world.is_one_swarm, within=2)
        world.start(machine)
        world.expect("one swarm", world.is_one_swarm, within=10)

    assert known(world) == [directive] * 2


def test_the_next_leader_refuses_steps_of_a_history_that_was_reset(world):
    leader, *trainers = start(world, "abc")
    for trainer in trainers:
        trainer.advertise(history("old", 5))
    direct(world, leader.machine, era=1, ended_origins=[b"old"])
    world.run(0.2)
    world.kill(leader.machine)

    assert [call.refusal.fault for call in average(world, *trainers, within=3)] == [pb.FAULT_RUN_ENDED] * 2


def test_after_a_rollback_steps_wait_for_the_keeper(world):
    trainers = start(world, "ab")
    direct(world, trainers[0].machine, era=1, rollback_step=2)
    for trainer in trainers:
        trainer.advertise(history("a", 5))
        trainer.average()
    world.run(30)

    assert reason(trainers[1]) == "run 'default' has been rolled back to step 2, and waits for its keeper"
