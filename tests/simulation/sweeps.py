"""A round with a head start, and a fault at each point between one verdict and the next.

All stories of a sweep have one seed, so they are alike until their fault. For every fault at every point:
`python -m tests.simulation.sweeps`.
"""

import itertools
import multiprocessing
from contextlib import contextmanager

from averager.wire.features import own_features
from tests.simulation import chaos
from tests.simulation.guarantees import Violation, require
from tests.simulation.peer import SILENCE_SECONDS
from tests.simulation.trainer import Habits
from tests.simulation.training import staging
from tests.simulation.training.programs import Recipe
from tests.simulation.training.world import TrainingWorld
from tests.simulation.world import World

_ROUNDS_BEFORE = 3


# Each fault returns the seconds until it is to be healed.


def kill(world, machine):
    world.kill(machine if isinstance(world, World) else world.programs[machine])
    return 1.5


def kill_with_the_leader(world, machine):
    kill(world, world.machines[0])
    return kill(world, machine)


def freeze(world, machine):
    world.freeze(machine)
    return SILENCE_SECONDS + 1


def cut_off(world, machine):
    world.isolate(machine)
    return SILENCE_SECONDS + 1


def reset(world, machine):
    for socket in list(machine.sockets):
        world.reset(socket)
    return 1


def time_out(world, machine):
    for trainer in world.trainers_on(machine):
        trainer.time_out(trainer.call)
    return 1


def time_out_unaware(world, machine):
    """Its chunks get through to the others, and the leader's orders do not get through to it."""
    world.cut([world.machines[0]], [machine], one_way=True)
    world.clock.after(0.1, time_out, world, machine)
    return SILENCE_SECONDS + 1


def time_out_unaware_and_lose_the_leader(world, machine):
    world.clock.after(0.1, world.isolate, machine)
    world.clock.after(0.1, world.kill, world.machines[0])
    return time_out_unaware(world, machine) + SILENCE_SECONDS


def pause(world, machine):
    (server := world.programs[machine]).steer("paused")
    last_plan = world.last_plan
    world.run(2 * SILENCE_SECONDS)
    require(world.last_plan is last_plan, "a round was planned in a pause")
    require(len({trainer.history.id for trainer in world.trainers}) == 1, "trainers have paused at different steps")
    server.steer("running")
    return 1


_FAULTS = [kill, freeze, cut_off, reset]
NODE_FAULTS = [
    *itertools.product(_FAULTS, "abd"),
    *itertools.product([time_out], "ab"),
    *itertools.product([time_out_unaware, time_out_unaware_and_lose_the_leader, kill_with_the_leader], "b"),
]
TRAINER_FAULTS = [*itertools.product(_FAULTS, "abd"), (pause, "a")]


def nodes(phases, point, fault, victim):
    """A point is one event. The leader has a trainer and no share, and `d` has a share and no trainer."""
    world, habits = World(), Habits(min_trainers=1, rank=4 * (phases - 1), compute_seconds=0.3, shape=(512, 512))
    options = {"join": "a", "features": own_features(), "transfer_seconds": 0.02}
    for name in "abc":
        world.add(name, habits=[habits], bandwidth_mbps=10 if name == "a" else 100, **options)
    world.add("d", habits=[], standalone=True, bandwidth_mbps=100, **options)
    for machine in world.machines:
        world.start(machine)
        world.run(0.05)
    trainers, events = world.trainers_on(*world.machines), itertools.count()

    def is_over():
        return all(len(trainer.results) > _ROUNDS_BEFORE for trainer in trainers)

    world.expect("some rounds", lambda: len(trainers[0].results) == _ROUNDS_BEFORE, within=5)
    world.expect("the point", lambda: next(events) == point or is_over(), within=5)
    if is_over():
        require(trainers[0].results[-1].plan.was_forecast, "the round had no head start")
        return False
    with _telling(world, point, fault, victim):
        world.guarantees.forbids_write_offs = fault is kill
        world.run(fault(world, world.machines["abcd".index(victim)]))
        if fault is kill:
            rounds = [[call.plan.round for call in t.results] for t in trainers if t.is_alive]
            require(all(own == list(range(1, len(own) + 1)) for own in rounds), f"a survivor missed a round: {rounds}")
        world.guarantees.forbids_write_offs = False
        chaos.heal(world)
    return True


def whole_trainers(phases, point, fault, victim):
    """A point is one instant at which anything happens. The leader is a keeper, and the server of `d`."""
    with TrainingWorld() as world:
        world.excuses.append(staging.LOST_MEAN)
        server = world.add_server("a", is_keeper=True)
        recipe, instants = Recipe(compression="fp32" if phases == 1 else "powersgd:1"), set()
        trainers = [world.add_trainer(name, recipe, join="a", compute_seconds=0.3) for name in "bc"]
        trainers.append(world.add_trainer("d", recipe, server=server, compute_seconds=0.3))
        for program in world.programs.values():
            world.start(program)

        def is_over():
            return all(trainer.step > _ROUNDS_BEFORE + 1 for trainer in trainers)

        world.expect("some steps", lambda: any(trainer.step > _ROUNDS_BEFORE for trainer in trainers), within=10)
        world.expect("the point", lambda: instants.add(world.clock.now) or len(instants) > point or is_over(), within=5)
        if is_over():
            require(world.last_plan.was_forecast, "the step had no head start")
            return False
        with _telling(world, point, fault, victim):
            world.run(fault(world, world.machines["abcd".index(victim)]))
            staging.heal(world)
            world.invariants.conclude()
            _require_whole_credits(server.node)
        return True


def _require_whole_credits(node):
    """Of a keeper's peer, which has seen some steps and been told of the others."""
    chronicle = next(node.chronicles.latest())
    require(sum(chronicle.credits.values()) >= chronicle.history.samples, f"a step is not credited: {chronicle}")


def sweep(story, phases, faults):
    """Each point gets the next of the faults. Returns the number of points."""
    for point, (fault, victim) in enumerate(itertools.cycle(faults)):
        if not story(phases, point, fault, victim):
            break
    return point


@contextmanager
def _telling(world, point, fault, victim):
    try:
        yield
    except Violation as violation:
        violation.add_note(f"{world.transcript}\nThe fault was {fault.__name__} on {victim}, at point {point}.")
        raise


if __name__ == "__main__":
    kinds = (nodes, NODE_FAULTS), (whole_trainers, TRAINER_FAULTS)
    sweeps = [(story, phases, [fault]) for story, faults in kinds for phases in (1, 2) for fault in faults]
    with multiprocessing.Pool() as pool:
        print(f"{sum(pool.starmap(sweep, sweeps, chunksize=1)):,} stories: none failed")
