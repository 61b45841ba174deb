"""Invites in the line of succession, and revocations on their way through a swarm."""

import pytest

from averager.v1 import swarm_pb2 as pb
from tests.simulation.peer import SIGNED
from tests.simulation.trainer import Habits
from tests.swarm.scenes import average


def start(world, **machines):
    """Takes each machine's options. The first leads at the start."""
    habits = [Habits(compute_seconds=None)]
    started = [world.add(name, join=list(machines)[:1], habits=habits, **options) for name, options in machines.items()]
    for machine in started:
        world.start(machine)
    world.expect("one swarm", world.is_one_swarm, within=1)
    world.run(0.2)
    return started


def revoke(world, machine, name):
    greeting = pb.Greeting(revocations=[pb.Revocation(name=name, signature=SIGNED)])
    world.setups[machine].peer.act(world.node_on(machine).on_greeting, greeting)


@pytest.mark.parametrize("seed", range(5))
def test_a_holder_of_the_secret_succeeds_before_any_volunteers_server(world, seed):
    world.random.seed(seed)
    volunteer = {"invite": "ada", "standalone": True}
    first, _, holder, _ = start(world, a={}, b=volunteer, c={}, d=volunteer)
    world.kill(first)
    world.expect("a new leader", world.is_one_swarm, within=2)
    assert world.leaders() == [holder]


def test_a_volunteer_hands_over_to_a_holder_and_rounds_go_on(world):
    machines = start(world, a={"invite": "ada"}, b={"invite": "bob"}, c={})
    world.expect("the holder to lead", lambda: world.leaders() == machines[2:] and world.is_one_swarm(), within=7)
    assert [len(call.names) for call in average(world, *world.trainers_on(*machines))] == [3, 3, 3]


def test_a_volunteer_keeps_the_lead_from_a_holder_that_cannot_be_dialled(world):
    volunteer, _ = start(world, a={"invite": "ada"}, b={"dialable": False})
    world.run(30)
    assert (world.leaders(), world.node_on(volunteer).peers.term) == ([volunteer], 1)


@pytest.mark.parametrize("told", range(3))
@pytest.mark.parametrize("revoked", ["ada", "bob"])
def test_a_revocation_reaches_everyone_from_anywhere(world, told, revoked):
    machines = start(
        world, a={"invite": "ada"}, b={"invite": "bob"}, c={"invite": "cy"}, d={"invite": "di", "outbound_only": True}
    )
    rest = [machine for machine in machines if world.setups[machine].invite != revoked]

    revoke(world, machines[told], revoked)
    world.run(2)

    for machine in rest:
        node = world.node_on(machine)
        assert (list(node.revocations.by_name), len(node.peers.roster)) == ([revoked], 3)
    assert [len(call.names) for call in average(world, *world.trainers_on(*rest))] == [3, 3, 3]
