"""Short ways to set a scene on the simulator."""

from averager.wire import pb
from tests.simulation.trainer import Habits


def start_swarm(world, names, links=None, **habits):
    """A trainer on each machine, which calls only when told to. The first machine leads."""
    habits = Habits(**{"compute_seconds": None, **habits})
    machines = [world.add(name, join=names[0], habits=[habits], **(links or {}).get(name, {})) for name in names]
    for machine in machines:
        world.start(machine)
    world.expect("one swarm", world.is_one_swarm, within=1)
    world.run(0.2)  # for the leader to dial back
    return world.trainers_on(*machines)


def finish(world, *calls, within):
    world.expect("the calls to end", lambda: all(call.ended_at is not None for call in calls), within=within)
    return calls


def average(world, *trainers, within=1):
    return finish(world, *[trainer.average() for trainer in trainers], within=within)


def history(name, step, *, era=0):
    """Those of one name have one origin."""
    origin = name.encode() if step else b""
    return pb.History(id=f"{name}{step}".encode(), step=step, samples=10 * step, origin=origin, era=era)


def head_status(trainer):
    return trainer.peer.member.trainers[trainer.id].head_status


def reducers(world, call):
    return sorted(world.peers[share.peer].machine.name for share in call.plan.shares)


def reason(trainer):
    (text,) = trainer.peer.node.reasons(trainer.id).values()
    return text
