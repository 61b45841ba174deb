"""The stories about runs that have keepers."""

import math

from averager.swarm.roles.leader import Leader
from tests.simulation.guarantees import require
from tests.simulation.training.programs import RUN
from tests.simulation.training.staging import (
    FORMING_SECONDS,
    HEALING_SECONDS,
    LOST_MEAN,
    OPTIMIZERS,
    SILENCE_SECONDS,
    await_moment,
    draw_recipe,
    heal,
)
from tests.simulation.training.storm import KeptStorm


def kept_storm(world, random):
    """Anything may happen to trainers, keepers and disks, the organiser may take the run back, and then it heals."""
    _build(world, random, min_trainers=random.choice([1, 2, 2]), has_evaluator=random.random() < 0.15)
    for trainer in world.trainers:
        trainer.timeout_seconds = random.choice([None, None, None, random.uniform(0.2, 6)])
        trainer.saves_until_step = random.choice([-1, 1, 2, math.inf])
        trainer.waits_when_alone, trainer.overlaps = random.random() < 0.5, random.random() < 0.4
    world.excuses.append(LOST_MEAN)
    for program in world.programs.values():
        is_late = program in world.keepers and program.options["join"] and random.random() < 0.4
        world.clock.after(random.uniform(0, 6 if is_late else 0.5), world.start, program)
    world.run(random.choice([0, 2, 4]))
    storm = KeptStorm(world, random)
    storm.blow()
    world.clock.after(HEALING_SECONDS / 2, storm.reset_if_stuck)
    heal(world)


def night(world, random):
    """Every trainer goes, and the keepers may crash. Those who come next go on from there, whatever they bring."""
    _start_kept(world, random)
    for keeper in world.keepers:
        keeper.disk.seconds_a_change = random.choice([0.001, 0.001, 0.2])
    world.run(random.uniform(0, 3))
    are_killed = random.random() < 0.4
    for trainer in world.trainers:
        world.kill(trainer) if are_killed else world.interrupt(trainer)
    world.expect("every trainer to exit", lambda: not any(t.is_running for t in world.trainers), within=FORMING_SECONDS)
    reached = [keeper.saved for keeper in world.keepers] if are_killed else [t.history for t in world.trainers]
    evening = max(reached, key=lambda history: history.step)
    for keeper in world.keepers:
        if random.random() < 0.7:
            world.kill(keeper)
            world.start(keeper)
    world.run(2 * SILENCE_SECONDS)
    for trainer in world.trainers:
        trainer.steps_elsewhere = random.choice([0, 0, 50])
    heal(world)
    for morning in (trainer.history for trainer in world.trainers):
        require(morning.origin == evening.origin and morning.step > evening.step, f"step {evening.step} was lost")


def going_back(world, random):
    """A reset or a rollback holds, though servers restart, leaders change, and trainers bring older checkpoints."""
    _start_kept(world, random)
    world.expect_step(world.trainers, within=FORMING_SECONDS)
    keeper, *others = random.sample(world.keepers, len(world.keepers))
    for absent in (*others, *world.trainers):
        if absent.options.get("join") and random.random() < 0.4:
            world.kill(absent)
    world.run(0.2)
    command = keeper.go_back(random.choice([None, keeper.saved.step, max(keeper.saved.step - 1, 1)]))
    world.expect("the command to end", command.done, within=FORMING_SECONDS)
    directive = keeper.node.directives.by_run.get(RUN)
    world.run(random.choice([0, 0, 2]))
    for program in world.programs.values():
        if random.random() < 0.5:
            world.kill(program)
    heal(world)
    if command.result():
        world.expect("the new era", lambda: all(t.history.era == directive.era for t in world.trainers), within=60)


def useless_keeper(world, random):
    """A keeper fails in mid-round, and stays so. The trainers must step again in time."""
    _start_kept(world, random, can_host=False)
    keeper, fault = random.choice(world.keepers), random.choice(["slow disk", "full disk", "kill", "freeze"])
    await_moment(world, random.choice(["plan", "Reduce", "verdict", "disk"]))
    keeper.log(f"FAILS: {fault}")
    seconds = 5  # for the slowest trainer's batches
    if fault == "slow disk":
        keeper.disk.seconds_a_change = 60
    elif fault == "full disk":
        keeper.disk.capacity_bytes = 0
    else:
        world.kill(keeper) if fault == "kill" else world.freeze(keeper.machine)
        seconds += SILENCE_SECONDS * (1 + isinstance(keeper.node.role, Leader))
    for _ in range(4):
        world.expect_step(world.trainers, within=seconds)


def lone_wait(world, random):
    """A trainer waits for company when the other has left, and the run goes on when a stranger comes."""
    waiter, leaver = random.sample(_build(world, random, min_trainers=2), 2)
    waiter.waits_when_alone, waiter.recipe.patience_seconds = True, 1.5
    _start(world)
    world.interrupt(leaver)
    world.run(6)
    require(waiter.is_running, "a trainer that was to wait has exited")
    leaver.checkpoint = None
    heal(world)


WEIGHTS = {kept_storm: 34, night: 5, going_back: 6, useless_keeper: 4, lone_wait: 1}


def _build(world, random, *, min_trainers, has_evaluator=False, can_host=True):
    """One or two keepers and two trainers, which it returns. The first machine is a server, and may keep nothing."""
    recipe = draw_recipe(random, min_trainers=min_trainers, optimizer=random.choice(OPTIMIZERS), averages_loss=None)
    recipe.is_foldable = random.random() < 0.7
    first, *others = random.choice([[True], [True], [True, True], [True, True], [False, True]])
    servers = [
        world.add_server("a", is_keeper=first),
        *(world.add_server("k", join="a", is_keeper=True) for _ in others),
    ]
    for name in "bcd"[: 2 + has_evaluator]:
        reach = random.choice(["open", "open", "open", "outbound-only"]) if can_host else "open"
        world.add_trainer(
            name,
            recipe,
            join="a",
            server=random.choice([None, None, random.choice(servers)]) if can_host else None,
            outbound_only=reach == "outbound-only",
            link={"dialable": reach == "open", "latency_seconds": random.choice([0.0005, 0.005, 0.04])},
            is_evaluator=name == "d",
            compute_seconds=random.choice([1.0, 1.4]),
            saves_until_step=random.choice([-1, 1, math.inf]),
        )
    return world.trainers


def _start(world):
    for program in world.programs.values():
        world.start(program)
    world.expect_step(world.trainers, within=FORMING_SECONDS)
    world.expect_keepers_to_follow(within=FORMING_SECONDS)


def _start_kept(world, random, **options):
    _build(world, random, min_trainers=random.choice([1, 2]), **options)
    _start(world)
