"""A run starts from the weights that most of its trainers hold."""

from tests.swarm.scenes import head_status, history, start_swarm


def advertise(world, trainers, weights):
    for trainer, name in zip(trainers, weights, strict=True):
        trainer.advertise(history(name, 0))
    world.run(0.1)


def told(trainers):
    """For each: that it is to wait, the weights that it is to fetch, or that it keeps its own."""
    return ["waits" if status.hold else status.head.id[:1].decode() or "keeps" for status in map(head_status, trainers)]


def test_the_majority_wins_over_the_trainer_that_came_first(world):
    trainers = start_swarm(world, "abc")
    advertise(world, trainers, "xyy")

    assert told(trainers) == ["y", "keeps", "keeps"]


def test_a_tie_goes_to_the_trainer_that_came_first(world):
    trainers = start_swarm(world, "ab")
    advertise(world, trainers, "xy")

    assert told(trainers) == ["keeps", "x"]


def test_nobody_gives_up_its_weights_while_a_silent_trainer_could_turn_the_vote(world):
    trainers = start_swarm(world, "abc")
    advertise(world, trainers[:2], "xy")
    calls = [trainer.average() for trainer in trainers[:2]]
    world.run(5)
    assert told(trainers[:2]) == ["waits", "waits"]
    assert [call.ended_at for call in calls] == [None, None]

    advertise(world, trainers[2:], "y")
    assert told(trainers) == ["y", "keeps", "keeps"]


def test_a_silent_trainer_that_could_not_turn_it_is_not_waited_for(world):
    trainers = start_swarm(world, "abcd")[:3]
    advertise(world, trainers, "yyx")

    assert told(trainers) == ["keeps", "keeps", "y"]


def test_trainers_that_have_yet_to_come_are_waited_for_until_patience_runs_out(world):
    trainers = start_swarm(world, "ab", min_trainers=3, patience_seconds=4)
    advertise(world, trainers, "xy")
    world.run(3.5)
    assert told(trainers) == ["waits", "waits"]

    world.run(1)
    assert told(trainers) == ["keeps", "x"]
