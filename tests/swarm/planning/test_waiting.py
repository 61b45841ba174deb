"""Whom a round waits for, and when a call ends without one."""

import pytest

from averager.v1 import swarm_pb2 as pb
from tests.simulation.trainer import Habits
from tests.swarm.scenes import average, finish, reason, start_swarm


def seconds(call):
    return call.ended_at - call.started_at


def test_a_round_waits_for_a_trainer_that_comes_within_patience(world):
    a, b, c = start_swarm(world, "abc")
    early = a.average(), b.average()
    world.run(9)
    assert reason(a) == "waiting up to 10 s for 'c' to call average"

    calls = finish(world, *early, c.average(), within=1)
    assert [call.names for call in calls] == 3 * [["a", "b", "c"]]


def test_a_trainer_that_outlasts_patience_is_waited_for_only_once(world):
    a, b, _ = start_swarm(world, "abc")
    first, _ = average(world, a, b, within=11)
    second, _ = average(world, a, b)

    assert seconds(first) > 10
    assert first.names == second.names == ["a", "b"]
    assert "goes without 'c', not ready after 10 s" in world.transcript


def test_patience_starts_only_when_enough_trainers_are_ready(world):
    a, b, _ = start_swarm(world, "abc")
    alone = a.average()
    world.run(30)
    assert reason(a).startswith("1 of the 2 trainers needed are ready")
    assert "'b' has not called average" in reason(a)

    _, second = finish(world, alone, b.average(), within=11)
    assert seconds(second) > 10


def test_repeated_misses_double_the_rounds_that_do_not_wait(world):
    a, b, c = start_swarm(world, "abc", patience_seconds=2)

    def rounds_until_c_is_waited_for():
        return next(count for count in range(99) if seconds(average(world, a, b, within=3)[0]) > 2)

    excused = []
    for _ in range(5):
        excused.append(rounds_until_c_is_waited_for())
        late = c.average()
        world.run(0.1)
        finish(world, late, a.average(), b.average(), within=1)
    assert excused == [0, 0, 1, 3, 7]


def test_a_slow_trainer_does_not_starve(world):
    a, _, slow = start_swarm(world, "abc", compute_seconds=0.5, patience_seconds=1)
    slow.habits.compute_seconds = 5
    world.run(60)

    assert len(slow.results) >= 9
    assert len(a.results) > 4 * len(slow.results)


def test_a_paused_trainer_is_not_waited_for_until_it_resumes(world):
    a, b, c = start_swarm(world, "abc")
    c.pause()
    assert average(world, a, b)[0].names == ["a", "b"]

    c.pause(False)
    world.run(0.1)
    a.average(), b.average()
    world.run(1)
    assert reason(a) == "waiting up to 10 s for 'c' to call average"


def test_a_trainer_with_a_nan_is_excused_from_one_round(world):
    a, b, c = start_swarm(world, "abc")
    c.skip()
    assert average(world, a, b)[0].names == ["a", "b"]

    a.average(), b.average()
    world.run(1)
    assert reason(a) == "waiting up to 10 s for 'c' to call average"


def test_weight_zero_receives_and_counts_as_present(world):
    a, b = start_swarm(world, "ab")
    b.habits.weight = 0
    assert [call.names for call in average(world, a, b)] == [["a"], ["a"]]


def test_a_round_of_only_zero_weights_is_refused(world):
    a, b = start_swarm(world, "ab", weight=0)
    assert [call.refusal.fault for call in average(world, a, b)] == 2 * [pb.FAULT_NO_WEIGHT]


def test_the_majority_decides_a_mismatch_even_against_the_leader(world):
    a, b, c = start_swarm(world, "abc")
    a.habits.shape = (512, 1024)
    odd, *rest = average(world, a, b, c)

    assert odd.refusal.fault == pb.FAULT_MISMATCH
    assert "tensor 'w' has shape (512, 1024) here, and (1024, 1024) there" in odd.refusal.reason
    assert [call.names for call in rest] == 2 * [["b", "c"]]


def test_newcomers_cannot_outvote_trainers_that_have_averaged(world):
    a, b, *newcomers = start_swarm(world, "abcde")
    average(world, a, b, within=11)
    for newcomer in newcomers:
        newcomer.habits.rank = 4
    refused = [newcomer.average() for newcomer in newcomers]
    world.run(0.1)
    first, _ = average(world, a, b)

    assert first.names == ["a", "b"]
    assert all("PowerSGD rank 4 here, and no PowerSGD there" in call.refusal.reason for call in refused)


@pytest.mark.parametrize("leaver", ["leader", "follower"])
def test_a_clean_departure_that_leaves_too_few_ends_the_run(world, leaver):
    trainers = start_swarm(world, "ab")
    leaving, staying = trainers if leaver == "leader" else reversed(trainers)
    average(world, leaving, staying)
    world.close(leaving.machine)
    (call,) = average(world, staying, within=11)

    assert call.refusal.fault == pb.FAULT_RUN_ENDED
    assert f"trainer {leaving.machine.name!r} left" in call.refusal.reason
    assert seconds(call) >= 10


def test_an_arrival_within_patience_saves_a_deserted_run(world):
    a, b = start_swarm(world, "ab")
    world.close(b.machine)
    call = a.average()
    world.run(8)
    world.start(b.machine)
    world.run(20)

    finish(world, call, world.trainers_on(b.machine)[0].average(), within=1)
    assert call.names == ["a", "b"]


def test_a_crash_does_not_end_the_run(world):
    a, b = start_swarm(world, "ab")
    world.kill(b.machine)
    call = a.average()
    world.run(60)

    assert call.ended_at is None
    assert reason(a).startswith("run 'default' needs 2 trainers for a round and has only 'a'")


def test_clashing_names_get_numbers_that_outlast_the_leader(world):
    habits = [Habits(compute_seconds=None)]
    machines = [world.add(name, join="a", habits=habits, trainer_name="laptop") for name in "abc"]
    for machine in machines:
        world.start(machine)
        world.run(1)
    a, b, c = world.trainers_on(*machines)
    assert average(world, a, b, c)[0].names == ["laptop", "laptop-2", "laptop-3"]

    world.kill(a.machine)
    assert average(world, b, c)[0].names == ["laptop-2", "laptop-3"]


def test_a_trainer_whose_timeout_is_shorter_than_a_round_cannot_abort_it_for_ever(world):
    a, b, c = start_swarm(world, "abc")
    calls = a.average(), b.average()
    call = c.average()
    world.expect("a plan", lambda: not c.peer.member.is_idle, within=1)
    c.time_out(call)
    c.average()

    assert [call.names for call in finish(world, *calls, within=1)] == 2 * [["a", "b"]]


def test_trainers_that_only_receive_wait_for_one_that_gives_and_say_why_it_does_not(world):
    a, b, c = start_swarm(world, "abc")
    a.habits.weight = b.habits.weight = 0
    c.pause()
    calls = a.average(), b.average()
    world.run(60)
    assert reason(a) == "every ready trainer has weight 0, so the round waits for another: 'c' is paused"

    assert [call.names for call in finish(world, *calls, c.average(), within=1)] == 3 * [["c"]]
