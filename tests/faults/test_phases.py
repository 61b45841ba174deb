"""One of three peers is killed or frozen at each phase of a round."""

import signal
from typing import NamedTuple

import pytest

from benchmarks.chaos.processes import until
from benchmarks.chaos.trainer import LOW_RANK
from tests.faults import traps
from tests.faults.fleet import BRIEF, agreed, average, begin, meet, names, outcome


class Case(NamedTuple):
    role: str
    trap: object
    counted: set  # Whether the victim may be in the survivors' mean.
    key: str = ""


CASES = [
    *(Case(role, traps.ready, {False}) for role in ("leader", "follower")),
    *(Case(role, traps.mid_exchange, {False}) for role in ("leader", "follower")),
    *(Case(role, traps.staged, {False, True}) for role in ("leader", "follower")),
    Case("leader", traps.half_committed, {True}),
    Case("follower", traps.committed, {True}),
    *(Case(role, traps.between_p_and_q, {False}, LOW_RANK) for role in ("leader", "follower")),
    *(Case(role, traps.in_q, {False}, LOW_RANK) for role in ("leader", "follower")),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.role}-{case.trap.__name__}")


def cast(fleet, case, number):
    leader, follower, other = fleet.swarm(3, compression="powersgd:2")
    victim, survivors = (leader, [follower, other]) if case.role == "leader" else (follower, [leader, other])
    victim.ask(traps.arm, case.trap, number)
    return victim, survivors


def finish_without(victim, survivors, case):
    victim.begin(key=case.key)
    result = average(survivors, key=case.key)
    assert set(result.trainers) - {victim.name} == set(names(survivors))
    assert (victim.name in result.trainers) in case.counted
    return result


@each_case
def test_survivors_of_a_kill_finish_the_same_call_without_a_timeout(fleet, case):
    victim, survivors = cast(fleet, case, signal.SIGKILL)

    finish_without(victim, survivors, case)

    assert until(lambda: victim.exit_code, "the victim to die") == -signal.SIGKILL
    assert average(survivors, key=case.key).trainers == names(survivors)


@each_case
def test_survivors_of_a_freeze_finish_the_same_call_and_the_woken_peer_rejoins(fleet, case):
    fleet.silence = BRIEF
    victim, survivors = cast(fleet, case, signal.SIGSTOP)

    first = finish_without(victim, survivors, case)
    until(lambda: victim.is_frozen, "the victim to freeze")
    meet(survivors)
    victim.wake()
    meet([victim, *survivors])

    if victim.name in first.trainers:
        agreed([first, outcome(victim, 0)])
    else:  # Its call is still open, and belongs in the next round.
        second = agreed([average(survivors, key=case.key), outcome(victim, 0)])
        assert second.trainers == names([victim, *survivors])
    assert average([victim, *survivors], key=case.key).trainers == names([victim, *survivors])


def test_a_trainer_that_dies_while_it_waits_is_left_out(fleet):
    *survivors, victim = fleet.swarm(3)
    victim.begin()
    until(lambda: "has not called average" in str(survivors[0].status), "the leader to have the victim's offer")

    victim.kill()

    assert average(survivors).trainers == names(survivors)


def test_powersgd_starts_again_from_p_when_too_few_are_left_for_q(fleet):
    survivor, victim = fleet.swarm(2, compression="powersgd:2")
    victim.ask(traps.arm, traps.between_p_and_q, signal.SIGKILL)
    victim.begin(key=LOW_RANK)
    waiting = begin([survivor], key=LOW_RANK)
    assert until(lambda: victim.exit_code, "the victim to die") == -signal.SIGKILL

    newcomer = fleet.trainer("cy", join=survivor.address, compression="powersgd:2")

    assert agreed([average([newcomer], key=LOW_RANK), *waiting()]).trainers == ["ada", "cy"]
