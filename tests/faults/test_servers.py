"""Trainers that are attached to an `averager serve`."""

import signal

import pytest

from benchmarks.chaos.processes import until
from benchmarks.chaos.trainer import LOW_RANK
from tests.faults import traps
from tests.faults.fleet import BRIEF, agreed, average, begin, free_address, meet, names, outcome


def attach(fleet, address, *called, **options):
    return [fleet.trainer(name, peer=address, **options) for name in called]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_waiting_call_outlives_the_restart_of_its_server(fleet, number):
    address = free_address()
    server = fleet.server(address)
    early, late = attach(fleet, address, "ada", "bob")
    average([early, late])
    waiting = begin([early])
    until(lambda: "'bob' has not called" in str(late.status), "the server to have ada's offer")

    server.signal(number)
    until(lambda: server.exit_code is not None, "the server to end")
    fleet.server(address)

    result = agreed([average([late]), *waiting()])
    assert (result.trainers, result.missed) == (["ada", "bob"], 0)


@pytest.mark.parametrize(("trap", "key"), [(traps.mid_exchange, ""), (traps.in_q, LOW_RANK)], ids=["dense", "powersgd"])
def test_calls_outlive_a_server_that_is_killed_in_their_round(fleet, trap, key):
    address = free_address()
    server = fleet.server(address, trap=trap)
    trainers = attach(fleet, address, "ada", "bob", compression="powersgd:2")
    waiting = begin(trainers, key=key)
    assert until(lambda: server.exit_code, "the server to die") == -signal.SIGKILL

    fleet.server(address)

    assert agreed(waiting()).trainers == names(trainers)


def test_a_contribution_counts_once_though_its_server_dies_holding_the_commit(fleet):
    ada, bob = fleet.swarm(2)
    address = free_address()
    server = fleet.server(address, "--join", ada.address, trap=traps.committed)
    (cy,) = attach(fleet, address, "cy")
    meet([ada, bob, cy])
    cy.begin()
    assert average([ada, bob]).trainers == ["ada", "bob", "cy"]
    assert until(lambda: server.exit_code, "the server to die") == -signal.SIGKILL

    fleet.server(address, "--join", ada.address)
    meet([ada, bob, cy])

    assert agreed([average([ada, bob]), outcome(cy, 0)]).trainers == ["ada", "bob"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_trainer_that_fails_while_sending_does_not_expel_its_neighbours(fleet, number):
    fleet.silence = BRIEF if number == signal.SIGSTOP else fleet.silence
    address = free_address()
    fleet.server(address)
    *survivors, victim = [fleet.trainer("ada", join=address), *attach(fleet, address, "bob", "cy", "dan")]
    meet([*survivors, victim])
    victim.ask(traps.arm, traps.mid_upload, number)
    victim.begin()

    result = average(survivors)

    assert (result.trainers, result.attempts) == (names(survivors), 1)
    assert victim.exit_code == -signal.SIGKILL or victim.is_frozen
    if number == signal.SIGSTOP:
        victim.wake()
        meet([*survivors, victim])
        assert agreed([average(survivors), outcome(victim, 0)]).trainers == names([*survivors, victim])


def test_trainers_outlive_a_freeze_of_their_server(fleet):
    fleet.silence = BRIEF
    address = free_address()
    server = fleet.server(address)
    trainers = attach(fleet, address, "ada", "bob")
    meet(trainers)
    server.freeze()
    waiting = begin(trainers)
    until(lambda: all("Cannot reach the peer" in trainer.log for trainer in trainers), "both to notice")

    server.wake()

    assert agreed(waiting()).trainers == names(trainers)
