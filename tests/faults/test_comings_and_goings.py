"""Starts in any order, clean exits, restarts, and machines that are merely unwell."""

import os
import signal

import psutil
import pytest

from averager.config.settings import DEFAULT_SILENCE_SECONDS
from benchmarks.chaos.contributions import NAMES
from benchmarks.chaos.processes import until
from benchmarks.chaos.trainer import LOW_RANK, Trainer
from tests.faults import traps
from tests.faults.fleet import BRIEF, agreed, average, begin, free_address, meet, names, outlast_silence


def test_a_join_address_that_is_down_is_said_to_be_and_is_retried(fleet):
    address = free_address()
    early = fleet.trainer("ada", join=address)
    (lonely,) = begin([early], timeout=0.5)()
    assert lonely.error.startswith("RoundTimeout")
    until(lambda: f"cannot join {address}: nothing listens" in str(early.status), "ada to say what is wrong")

    late = fleet.trainer("bob", listen=address)

    assert average([early, late]).trainers == ["ada", "bob"]


def test_peers_started_at_once_with_one_join_list_form_one_swarm(fleet):
    addresses = [free_address() for _ in range(4)]
    swarm = [fleet.trainer(name, listen=own, join=addresses) for name, own in zip(NAMES, addresses, strict=False)]

    meet(swarm)

    assert average(swarm).trainers == names(swarm)


def test_two_swarms_become_one_when_the_peer_between_them_starts_last(fleet):
    left, middle, right = (free_address() for _ in range(3))
    west = [fleet.trainer("ada", listen=left), fleet.trainer("bob", join=[left, middle])]
    east = [fleet.trainer("cy", listen=right), fleet.trainer("dan", join=right)]
    meet(west)
    meet(east)

    everyone = [*west, *east, fleet.trainer("eve", listen=middle, join=right)]

    meet(everyone)
    assert average(everyone).trainers == names(everyone)


@pytest.mark.parametrize("role", ["leader", "follower"])
def test_a_clean_exit_costs_the_others_no_timeout(fleet, role):
    swarm = fleet.swarm(3)
    leaver = swarm.pop(0 if role == "leader" else 1)
    waiting = begin(swarm)
    until(lambda: f"for '{leaver.name}' to call" in str(leaver.status), "the round to wait for the leaver")

    leaver.ask(Trainer.close)

    assert agreed(waiting()).trainers == names(swarm)


@pytest.mark.parametrize("key", ["", LOW_RANK], ids=["dense", "powersgd"])
def test_the_last_round_completes_for_all_though_each_exits_at_once(fleet, key):
    swarm = fleet.swarm(4, compression="powersgd:2")

    assert average(swarm, key=key, then_exit=True).trainers == names(swarm)

    until(lambda: all(trainer.exit_code == 0 for trainer in swarm), "everyone to exit")
    assert not any("WARNING" in trainer.log for trainer in swarm)


@pytest.mark.parametrize("role", ["leader", "follower"])
def test_a_killed_trainer_restarts_at_once_under_its_name_and_address(fleet, role):
    swarm = fleet.swarm(3, min_trainers=3)
    victim = swarm.pop(0 if role == "leader" else 1)
    address = victim.address
    victim.ask(traps.arm, traps.mid_exchange, signal.SIGKILL)
    victim.begin()
    waiting = begin(swarm)
    assert until(lambda: victim.exit_code, "the victim to die") == -signal.SIGKILL

    reborn = fleet.trainer(victim.name, listen=address, join=swarm[0].address)

    assert agreed([average([reborn]), *waiting()]).trainers == ["ada", "bob", "cy"]


def test_a_restarted_seed_is_found_again_though_it_joins_nobody(fleet):
    seed, *others = fleet.swarm(3)
    address = seed.address
    seed.kill()
    meet(others)

    everyone = [fleet.trainer(seed.name, listen=address), *others]

    meet(everyone)
    assert average(everyone).trainers == names(everyone)


def test_a_trainer_restarted_while_its_former_self_hangs_counts_once(fleet):
    fleet.silence = BRIEF
    *others, hung = fleet.swarm(3, min_trainers=3)
    hung.freeze()

    reborn = fleet.trainer(hung.name, join=others[0].address)

    assert len(average([*others, reborn]).trainers) == 3


def test_wall_clocks_that_are_off_or_jump_have_no_effect(fleet):
    swarm = fleet.swarm(3)
    for jumps in ([600, -600, 0], [-86_400, 86_400, 600]):
        waiting = begin(swarm[:2])
        for trainer, seconds in zip(swarm, jumps, strict=True):
            trainer.ask(traps.shift_wall_clock, seconds)

        result = agreed([average(swarm[2:]), *waiting()])

        assert (result.trainers, result.attempts) == (names(swarm), 1)
    assert not any("WARNING" in trainer.log for trainer in swarm)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="threads cannot be pinned to a core here")
def test_nobody_is_taken_for_dead_on_a_machine_short_of_cpu(fleet):
    fleet.silence = DEFAULT_SILENCE_SECONDS
    swarm = fleet.swarm(3)
    core = min(os.sched_getaffinity(0))
    for trainer in swarm:
        for thread in psutil.Process(trainer.pid).threads():
            os.sched_setaffinity(thread.id, {core})
        trainer.ask(traps.hog_the_interpreter)

    outlast_silence(swarm)


def test_a_trainer_that_is_frozen_while_the_others_finish_is_told_that_the_run_has_ended(fleet):
    fleet.silence = BRIEF
    *others, frozen = fleet.swarm(3, patience=0)
    frozen.freeze()
    meet(others)
    for trainer in others:
        trainer.ask(Trainer.close)
    frozen.wake()

    assert begin([frozen])()[0].error.startswith("RunEnded")
