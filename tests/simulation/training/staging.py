"""How stories begin and end."""

import dataclasses

from tests.simulation.guarantees import require
from tests.simulation.training.programs import Recipe

OPTIMIZERS = ["every batch", "every batch", "every batch", "target batch size", "DiLoCo"]
SILENCE_SECONDS = 5.0
FORMING_SECONDS = 30.0
HEALING_SECONDS = 120.0  # past the penalties that a storm's cuts can earn
LOST_MEAN = "counted in a round whose mean was lost"


def draw_recipe(random, **fixed):
    recipe = Recipe(
        optimizer=random.choice([*OPTIMIZERS, *OPTIMIZERS, None]),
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


def build(world, random, recipe, count, *, has_evaluator=False, server_chance=0.3):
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


def start_healthy(world, random, recipe, count, **options):
    build(world, random, recipe, count, **options)
    for program in world.programs.values():
        world.start(program)
    world.expect_step(world.trainers, within=FORMING_SECONDS)


def await_moment(world, *moments):
    """Returns the program that first reaches one."""
    require(machine := world.run_to(moments, within=FORMING_SECONDS), f"no machine reached one of {moments}")
    return world.programs[machine]


def heal(world):
    """Ends every fault, restarts whatever has exited or does so later, and demands a step of all, keepers included."""
    world.mend()
    world.after_exit = lambda program: world.clock.after(0.1, world.start, program)
    for program in world.programs.values():
        world.thaw(program.machine)
        world.start(program)
    for trainer in world.trainers:
        world.resume(trainer)
        trainer.drop_timeout()
    for keeper in world.keepers:
        keeper.disk.mend()
    world.expect_step(world.trainers, within=HEALING_SECONDS)
    world.expect_keepers_to_follow(within=HEALING_SECONDS)
