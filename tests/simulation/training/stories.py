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
from tests.simulation.training.programs import Recipe, ScriptCrash, Trainer

_MOMENTS_OF_A_ROUND = ["plan", "Reduce", "verdict", "between phases", "Contribute", "committed", "Publish"]
_MOMENTS_OF_RECOVERY = ["hello", "roster", "refusal", "Take", "Give", "NextWish", "Attach"]
_OPTIMIZERS = ["every batch", "every batch", "every batch", "target batch size", "DiLoCo"]
_SILENCE_SECONDS = 5.0
_FORMING_SECONDS = 30.0
_HEALING_SECONDS = 120.0  # past the penalties that a storm's cuts can earn
_LOST_MEAN = "counted in a round whose mean was lost"
_BUG = "a bug in the reducer"


def play(world, seed):
    story, random = story_of(seed)
    with world:
        world.log("story", story.__name__)
        story(world, random)
        world.invariants.conclude()


def story_of(seed):
    random = Random(f"story {seed}")
    weights = {storm: 162, recovery: 14, ending: 14, shaky_start: 4, comeback: 2, outage: 2, crowd: 1, full_swarm: 1}
    return random.choices(list(weights), list(weights.values()))[0], random


def storm(world, random):
    """Anything may happen to anyone, and then it all heals."""
    count = random.choice([2, 2, 2, 2, 3])
    recipe = _recipe(random, min_trainers=random.choice([1, 2, 2]))
    _build(world, random, recipe, count, has_evaluator=bool(recipe.optimizer) and random.random() < 0.2)
    for trainer in world.trainers:
        trainer.timeout_seconds = random.choice([None, None, None, random.uniform(0.2, 6)])
        trainer.saves_until_step = random.choice([-1, 1, math.inf])
    world.excuses.append(_LOST_MEAN)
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
    _start_healthy(world, random, recipe, count, server_chance=0.3 * (fault == "stall"))
    moments = ["plan", "Contribute"] if recipe.compression == "fp32" else ["between phases"]
    victim, seconds = _await_moment(world, *moments), _SILENCE_SECONDS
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
    recipe = _recipe(random, min_trainers=2, optimizer=random.choice(_OPTIMIZERS), averages_loss=None)
    _start_healthy(world, random, recipe, count)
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
    recipe = _recipe(random, min_trainers=2, optimizer=random.choice(_OPTIMIZERS), averages_loss=None)
    server, trainers = _start_on_server(world, recipe)
    world.run(random.uniform(0.2, 0.8))
    victim = random.choice(trainers).machine
    for socket in list(victim.sockets):
        world.reset(socket)
    _await_moment(world, "Attach")
    world.cut([server.machine], [victim])
    world.run(random.uniform(0.5, 2))
    heal(world)


def comeback(world, random):
    """A machine sleeps through the round that counts it. The others go on, on two keys, so it has one to rejoin."""
    recipe = Recipe(optimizer=random.choice([None, "every batch"]), min_trainers=2, averages_loss="after")
    _start_healthy(world, random, recipe, 3, server_chance=0)
    if random.random() < 0.5:
        _await_moment(world, "verdict")
    victim = _await_moment(world, "Reduce").machine
    world.freeze(victim)
    world.cut([machine for machine in world.machines if machine is not victim], [victim], one_way=True)
    world.run(random.uniform(5.5, 8))
    for socket in list(victim.sockets):
        world.reset(socket)
    heal(world)


def outage(world, random):
    """Trainers lose their server for longer than it keeps a mean for them."""
    recipe = _recipe(random, min_trainers=2, optimizer=random.choice(_OPTIMIZERS), averages_loss=None)
    server, trainers = _start_on_server(world, recipe)
    world.expect_step(trainers, within=_FORMING_SECONDS)
    _await_moment(world, "committed")
    world.cut([server.machine], [trainer.machine for trainer in trainers[random.choice([0, 0, 1]) :]])
    world.run(40)
    heal(world)


def crowd(world, random):
    """Newcomers queue at one donor on a slow uplink. Their timeout is shorter than the queue, and must not pass."""
    recipe = Recipe(min_trainers=1, model_values=2**20, is_seeded=False)
    donor = world.add_trainer("a", recipe, compute_seconds=4.0)
    donor.machine.bytes_a_second = random.uniform(8e5, 12e5)
    world.start(donor)
    world.expect_step([donor], within=_FORMING_SECONDS)
    for name in "bcd":
        world.start(world.add_trainer(name, recipe, join="a", is_evaluator=True, compute_seconds=60, timeout_seconds=2))
    world.expect("every first sync to succeed", lambda: all(trainer.step for trainer in world.trainers), within=40)


def full_swarm(world, random):
    """A swarm has as many runs as it takes. A trainer of one more must be told so."""
    recipe = Recipe(optimizer=random.choice(_OPTIMIZERS), min_trainers=1)
    world.excuses.append("The swarm is full")
    with mock.patch.object(limits, "RUNS", 1):
        _start_healthy(world, random, recipe, 1)
        late = world.add_trainer("z", dataclasses.replace(recipe, run="another"), join="a")
        world.start(late)
        world.expect("a refusal", lambda: isinstance(late.error, PeerError), within=20)


def heal(world):
    """Ends every fault, restarts whatever has exited or does so later, and demands one step of all."""
    world.mend()
    world.after_exit = lambda program: world.clock.after(0.1, world.start, program)
    for program in world.programs.values():
        world.thaw(program.machine)
        world.start(program)
    for trainer in world.trainers:
        world.resume(trainer)
        trainer.drop_timeout()
    world.expect_step(world.trainers, within=_HEALING_SECONDS)


class Storm:
    """A few faults, close enough to overlap. Many wait for a delicate moment, and strike whoever reaches it."""

    def __init__(self, world, random):
        self._world, self._random = world, random
        self._is_over = False

    def blow(self):
        world, random = self._world, self._random
        world.run(random.choice([0.2, 1, 2.5]))
        for _ in range(random.randint(1, 3)):
            moments = random.sample(random.choice([_MOMENTS_OF_A_ROUND, _MOMENTS_OF_A_ROUND, _MOMENTS_OF_RECOVERY]), 2)
            self._strike(world.run_to(moments, within=random.choice([0, 1, 2])) or random.choice(world.machines))
        world.run(random.choice([0.3, 2, 2, 7]))
        self._is_over = True

    def _strike(self, at_hand):
        world, random = self._world, self._random
        victim = world.programs[random.choice([at_hand, at_hand, random.choice(world.machines)])]
        faults = [self._kill, self._kill, self._interrupt, self._freeze, self._cut, self._cut, self._reset, self._reset]
        faults += [self._lag, self._restart_trainers, self._spoil_batches]
        if victim.machine is not world.machines[0]:
            faults.append(self._move)
        if isinstance(victim, Trainer):
            faults += [self._stall, self._pause, self._drift, self._crash]
        self._later(random.choice([0, 0, 0.02]), random.choice(faults), victim)
        if random.random() < 0.4 and not self._is_over:
            world.at_next(random.choice(_MOMENTS_OF_RECOVERY), self._strike)

    def _kill(self, program):
        self._world.kill(program)
        self._later(self._duration(), self._world.start, program)

    def _interrupt(self, program, *error):
        self._world.interrupt(program, *error)
        self._later(self._duration(), self._world.start, program)

    def _crash(self, trainer):
        self._interrupt(trainer, ScriptCrash)

    def _restart_trainers(self, _):
        for trainer in self._world.trainers:
            if not trainer.is_evaluator:
                self._kill(trainer)

    def _freeze(self, program):
        if program.is_running:
            self._world.freeze(program.machine)
            self._later(self._duration(), self._world.thaw, program.machine)

    def _stall(self, trainer):
        self._world.stall(trainer)
        self._later(self._duration(), self._world.resume, trainer)

    def _cut(self, program):
        world, random = self._world, self._random
        others = [machine for machine in world.machines if machine is not program.machine]
        sides = random.sample([[program.machine], random.choice([others, others, random.sample(others, 1)])], 2)
        self._later(self._duration(), world.mend, world.cut(*sides, one_way=random.random() < 0.3))

    def _reset(self, program):
        sockets = list(program.machine.sockets)
        for socket in self._random.choice([sockets, self._random.sample(sockets, len(sockets[:1]))]):
            self._world.reset(socket)

    def _lag(self, program):
        program.log("LAGS")
        program.machine.latency_seconds = self._random.uniform(0.1, 1.0)
        self._world.clock.after(self._duration(), setattr, program.machine, "latency_seconds", 0.005)

    def _move(self, program):
        self._world.move(program.machine)

    def _spoil_batches(self, program):
        batches, everyone = self._random.randint(1, 2), self._random.random() < 0.6
        for trainer in self._world.trainers:
            if everyone or trainer is program:
                trainer.log(f"GETS NaN IN {batches} BATCH(ES)")
                trainer.bad_batches = batches

    def _pause(self, trainer):
        trainer.log("WILL PAUSE")
        trainer.pause_seconds = self._duration()

    def _drift(self, trainer):
        if trainer.is_running:
            trainer.log("DRIFTS")
            trainer.drift()

    def _duration(self):
        """Often near the silence limit, where recovery races the write-off."""
        return self._random.choice([0.1, 0.1, 2, 5, 8]) * self._random.uniform(0.7, 1.3)

    def _later(self, seconds, action, *arguments):
        self._world.clock.after(seconds, lambda: self._is_over or action(*arguments))


def _recipe(random, **fixed):
    recipe = Recipe(
        optimizer=random.choice([*_OPTIMIZERS, *_OPTIMIZERS, None]),
        compression=random.choice(["fp32", "fp32", "powersgd:1"]),
        patience_seconds=random.choice([1.5, 3.0, 10.0]),
        model_values=random.choice([256, 4096]),  # a snapshot is cheaper than two steps, or than many
        is_seeded=random.random() < 0.5,
        has_late_shapes=random.random() < 0.25,
        table_chance=random.choice([0, 0, 0.4]),
        averages_loss=random.choice([None, None, None, None, "after", "during"]),
    )
    recipe = dataclasses.replace(recipe, **fixed)
    # Else a restart could leave too few trainers on either key, each truthfully waiting for the others.
    if recipe.min_trainers > 1 or random.random() < 0.5:
        recipe.loss_timeout_seconds = random.uniform(1, 4)
    return recipe


def _build(world, random, recipe, count, *, has_evaluator=False, server_chance=0.3):
    """The first machine can be dialled, and is in every join list. It may be a server, or the evaluator."""
    names, server = iter("abcde"), None
    if random.random() < server_chance:
        server = world.add_server(next(names))
    roles = random.sample([False] * count + [True] * has_evaluator, count + has_evaluator)
    for is_evaluator, name in zip(roles, names, strict=False):
        reach = random.choice(["open"] * 6 + ["outbound-only", "undialable"]) if name != "a" else "open"
        world.add_trainer(
            name,
            recipe,
            join="a" * (name != "a"),
            server=random.choice([server, server, server, None]),
            outbound_only=reach == "outbound-only",
            link={"dialable": reach == "open", "latency_seconds": random.choice([0.0005, 0.005, 0.04])},
            is_evaluator=is_evaluator,
            compute_seconds=random.choice([1.0, 1.4, 1.8]),
        )


def _start_healthy(world, random, recipe, count, **options):
    _build(world, random, recipe, count, **options)
    for program in world.programs.values():
        world.start(program)
    world.expect_step(world.trainers, within=_FORMING_SECONDS)


def _start_on_server(world, recipe):
    server = world.add_server("a")
    trainers = [world.add_trainer(name, recipe, server=server) for name in "bc"]
    for program in world.programs.values():
        world.start(program)
    return server, trainers


def _await_moment(world, *moments):
    """Returns the program that first reaches one."""
    require(machine := world.run_to(moments, within=_FORMING_SECONDS), f"no machine reached one of {moments}")
    return world.programs[machine]


def _plant_bug(world):
    """The next chunk that any reducer is given raises an unexpected error."""
    world.excuses.append(_BUG)
    with mock.patch.object(Reducer, "add", side_effect=RuntimeError(_BUG)) as add:
        world.expect("the bug to strike", lambda: add.called, within=_FORMING_SECONDS)
