"""The stories that seeds tell about training. Most are storms, and the rest each hold a run to one promise.

A story draws from a generator of its own, so a seed keeps its cast and its faults when the protocol's timing changes.
"""

import dataclasses
import math
from random import Random
from unittest import mock

from averager import limits
from averager.exchange.reducer import Reducer
from averager_client import PeerError, RunEnded
from tests.simulation.guarantees import require
from tests.simulation.training import kept_stories
from tests.simulation.training.programs import Recipe, Trainer
from tests.simulation.training.staging import (
    FORMING_SECONDS,
    LOST_MEAN,
    OPTIMIZERS,
    SILENCE_SECONDS,
    await_moment,
    build,
    draw_recipe,
    heal,
    start_healthy,
)
from tests.simulation.training.storm import Storm

_BUG = "a bug in the reducer"


def play(world, seed):
    story, random = story_of(seed)
    with world:
        world.log("story", story.__name__)
        story(world, random)
        world.invariants.conclude()


def story_of(seed):
    random = Random(f"story {seed}")
    weights = {storm: 112, **kept_stories.WEIGHTS}
    weights |= {recovery: 14, ending: 14, shaky_start: 4, comeback: 2, outage: 2, crowd: 1, full_swarm: 1}
    return random.choices(list(weights), list(weights.values()))[0], random


def storm(world, random):
    """Anything may happen to anyone, and then it all heals."""
    count = random.choice([2, 2, 2, 2, 3])
    recipe = draw_recipe(random, min_trainers=random.choice([1, 2, 2]))
    build(world, random, recipe, count, has_evaluator=bool(recipe.optimizer) and random.random() < 0.2)
    for trainer in world.trainers:
        trainer.timeout_seconds = random.choice([None, None, None, random.uniform(0.2, 6)])
        trainer.saves_until_step = random.choice([-1, 1, math.inf])
        trainer.overlaps = random.random() < 0.4
    world.excuses.append(LOST_MEAN)
    stagger = random.choice([0, 0.1, 2])
    for program in world.programs.values():
        world.clock.after(random.uniform(0, stagger), world.start, program)
    Storm(world, random).blow()
    heal(world)


def recovery(world, random):
    """One trainer of a healthy run fails in mid-round, and stays so. The others must step again in time."""
    fault = random.choice(["stall", "stall", "move", "bug", "kill", "freeze"])
    count = random.choice([2, 3])
    recipe = Recipe(compression=random.choice(["fp32", "powersgd:1"]), min_trainers=count - 1)
    start_healthy(world, random, recipe, count, server_chance=0.3 * (fault == "stall"))
    moments = ["plan", "Contribute"] if recipe.compression == "fp32" else ["between phases"]
    victim, seconds = await_moment(world, *moments), SILENCE_SECONDS
    can_be_spared = any(machine.dialable and machine is not victim.machine for machine in world.machines)
    if fault == "move" or not (isinstance(victim, Trainer) and can_be_spared):
        victim = world.trainers[-1]
    others = [trainer for trainer in world.trainers if trainer is not victim]
    if fault == "stall":
        world.stall(victim)
        seconds = 2 * recipe.patience_seconds  # for its next phase, and then for its next call
    elif fault == "move":
        world.move(victim.machine)
        seconds += recipe.patience_seconds
    elif fault == "bug":
        _plant_bug(world)
    elif fault == "kill":
        world.kill(victim)
    else:
        world.freeze(victim.machine)
    for _ in range(2):  # the first may have been safe already
        world.expect_step(others, within=seconds + 5)


def ending(world, random):
    """A run reaches its last step while one trainer lags. That one must get there too, or learn that it is over."""
    count = random.choice([2, 3, 3])
    recipe = draw_recipe(random, min_trainers=2, optimizer=random.choice(OPTIMIZERS), averages_loss=None)
    start_healthy(world, random, recipe, count)
    recipe.last_step = max(trainer.step for trainer in world.trainers) + random.randint(1, 2)
    world.run(random.uniform(0, 2))
    laggard, seconds = random.choice(world.trainers), random.choice([1, 4, 12])
    if random.random() < 0.5:
        world.stall(laggard)
    else:
        world.freeze(laggard.machine)
    world.run(seconds)
    world.resume(laggard)
    world.thaw(laggard.machine)
    world.expect("every trainer to exit", lambda: not any(t.is_running for t in world.trainers), within=60)
    require(all(isinstance(t.error, RunEnded | None) for t in world.trainers), "a trainer got another error")


def shaky_start(world, random):
    """A trainer is still attaching to its server again when its optimizer first speaks up."""
    recipe = draw_recipe(random, min_trainers=2, optimizer=random.choice(OPTIMIZERS), averages_loss=None)
    server, trainers = _start_on_server(world, recipe)
    world.run(random.uniform(0.2, 0.8))
    victim = random.choice(trainers).machine
    for socket in list(victim.sockets):
        world.reset(socket)
    await_moment(world, "Attach")
    world.cut([server.machine], [victim])
    world.run(random.uniform(0.5, 2))
    heal(world)


def comeback(world, random):
    """A machine sleeps through the round that counts it. The others go on, on two keys, so it has one to rejoin."""
    recipe = Recipe(optimizer=random.choice([None, "every batch"]), min_trainers=2, averages_loss="after")
    start_healthy(world, random, recipe, 3, server_chance=0)
    if random.random() < 0.5:
        await_moment(world, "verdict")
    victim = await_moment(world, "Reduce").machine
    world.freeze(victim)
    world.cut([machine for machine in world.machines if machine is not victim], [victim], one_way=True)
    world.run(random.uniform(5.5, 8))
    for socket in list(victim.sockets):
        world.reset(socket)
    heal(world)


def outage(world, random):
    """Trainers lose their server for longer than it keeps a mean for them."""
    recipe = draw_recipe(random, min_trainers=2, optimizer=random.choice(OPTIMIZERS), averages_loss=None)
    server, trainers = _start_on_server(world, recipe)
    world.expect_step(trainers, within=FORMING_SECONDS)
    await_moment(world, "committed")
    world.cut([server.machine], [trainer.machine for trainer in trainers[random.choice([0, 0, 1]) :]])
    world.run(40)
    heal(world)


def crowd(world, random):
    """Newcomers queue at one donor on a slow uplink. Their timeout is shorter than the queue, and must not pass."""
    recipe = Recipe(min_trainers=1, model_values=2**20, is_seeded=False)
    donor = world.add_trainer("a", recipe, compute_seconds=4.0)
    donor.machine.bytes_a_second = random.uniform(8e5, 12e5)
    world.start(donor)
    world.expect_step([donor], within=FORMING_SECONDS)
    for name in "bcd":
        world.start(world.add_trainer(name, recipe, join="a", is_evaluator=True, compute_seconds=60, timeout_seconds=2))
    world.expect("every first sync to succeed", lambda: all(trainer.step for trainer in world.trainers), within=40)


def full_swarm(world, random):
    """A swarm has as many runs as it takes. A trainer of one more must be told so."""
    recipe = Recipe(optimizer=random.choice(OPTIMIZERS), min_trainers=1)
    world.excuses.append("The swarm is full")
    with mock.patch.object(limits, "RUNS", 1):
        start_healthy(world, random, recipe, 1)
        late = world.add_trainer("z", dataclasses.replace(recipe, run="another"), join="a")
        world.start(late)
        world.expect("a refusal", lambda: isinstance(late.error, PeerError), within=20)


def _start_on_server(world, recipe):
    server = world.add_server("a")
    trainers = [world.add_trainer(name, recipe, server=server) for name in "bc"]
    for program in world.programs.values():
        world.start(program)
    return server, trainers


def _plant_bug(world):
    """The next chunk that any reducer is given raises an unexpected error."""
    world.excuses.append(_BUG)
    with mock.patch.object(Reducer, "add", side_effect=RuntimeError(_BUG)) as add:
        world.expect("the bug to strike", lambda: add.called, within=FORMING_SECONDS)
