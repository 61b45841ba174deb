"""A fault at each point of a round with a head start, and proof that the simulator sees the rules of one broken."""

import pytest

from averager.swarm.member import member
from averager.swarm.member.head_starts import HeadStarts
from averager.swarm.member.member import Member
from averager.swarm.planning import forecasts
from tests.simulation import sweeps
from tests.simulation.guarantees import Violation
from tests.simulation.network import ignore
from tests.simulation.sweeps import nodes, sweep


@pytest.mark.parametrize("phases", [1, 2])
def test_guarantees_hold_after_a_fault_at_any_event(phases):
    assert sweep(nodes, phases, sweeps.NODE_FAULTS) > 100


@pytest.mark.parametrize("phases", [1, 2])
def test_trainers_and_their_keeper_go_on_after_a_fault_at_any_instant(phases):
    assert sweep(sweeps.whole_trainers, phases, sweeps.TRAINER_FAULTS) > 30


@pytest.mark.parametrize("fault", [sweeps.time_out_unaware, sweeps.time_out_unaware_and_lose_the_leader])
def test_catches_a_peer_that_takes_values_for_unsent_until_it_has_the_plan(monkeypatch, fault):
    on_offer = HeadStarts.on_offer
    monkeypatch.setattr(HeadStarts, "on_offer", lambda *arguments: on_offer(*arguments)[:0])
    with pytest.raises(Violation, match="was said not to be counted"):
        sweep(nodes, 1, [(fault, "b")])


def test_catches_a_head_start_that_is_taken_for_a_later_call(monkeypatch):
    monkeypatch.setattr(HeadStarts, "on_withdrawal", ignore)
    monkeypatch.setattr(forecasts, "_is_met", lambda *_: True)
    monkeypatch.setattr(member, "_fits", lambda *_: True)
    with pytest.raises(Violation, match="which names"):
        sweep(nodes, 1, [(sweeps.time_out, "b")])


def test_catches_a_trainer_that_is_left_with_the_mean_of_an_aborted_phase(monkeypatch):
    monkeypatch.setattr(Member, "_offers_based_on", lambda *_: [])
    with pytest.raises(Violation, match="missed"):
        sweep(nodes, 2, [(sweeps.kill, "b")])
