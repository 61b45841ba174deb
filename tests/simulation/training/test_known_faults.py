"""Each test takes out the fix of a real fault, or a rule that protects work, and names a seed that then fails."""

import itertools

import pytest

from averager.peer import transfer
from averager.peer.rounds import Rounds
from averager.swarm.membership import runs
from averager.swarm.membership.roster import Roster
from averager.swarm.node import Node
from averager.swarm.planning import ranking
from averager.swarm.planning.countdowns import Countdowns
from averager.swarm.planning.heads import Heads
from averager.swarm.planning.scheduler import Scheduler
from averager.swarm.roles.seeker import Seeker
from averager.wire.greetings import is_dialable
from averager_client._link.remote import RemoteAttachment
from averager_client._optim.catch_up.download import Download
from averager_client._optim.losses import Losses
from averager_client._optim.stepper import Stepper
from tests.simulation.network import ignore
from tests.simulation.seeds import failure_of
from tests.simulation.training.replica import OverlappedChainWork
from tests.simulation.training.stories import story_of

MOST_SEEDS = 300


@pytest.fixture
def finds(monkeypatch):
    """Undoes the patches in the end, to show that the seed fails for their sake alone.

    A change of the protocol's timing can make a known seed miss. Later seeds of the same story then stand in for it.
    """

    def finds(symptom, *, seed):
        alike = (later for later in itertools.count(seed, 2) if story_of(later)[0] is story_of(seed)[0])
        found = next((s for s in itertools.islice(alike, MOST_SEEDS) if symptom in (failure_of(s) or "")), None)
        assert found is not None
        monkeypatch.undo()
        assert failure_of(found) is None

    return finds


def pin(monkeypatch, kind, name, value):
    """Makes an attribute of every instance read as a constant."""
    monkeypatch.setattr(kind, name, property(lambda _: value, ignore), raising=False)


def test_steps_without_weight_that_wait_for_a_paused_evaluator(monkeypatch, finds):
    no_weight = Scheduler._no_weight

    def wait_for_everyone(self, who, ready, moved_on):
        return "waiting" if len(ready) < len(who.run.entries) else no_weight(self, who, ready, moved_on)

    monkeypatch.setattr(Scheduler, "_no_weight", wait_for_everyone)
    finds("expected within 120 s: a step", seed=233)


def test_a_run_that_waits_for_a_trainer_between_phases(monkeypatch, finds):
    monkeypatch.setattr(Scheduler, "_await_next_phase", lambda *_: "waiting")
    finds("a step that", seed=161)


def test_an_unexpected_error_that_is_only_logged(monkeypatch, finds):
    monkeypatch.setattr(Rounds, "_on_error", ignore)
    finds("a step that", seed=147)


def test_connections_that_outlive_a_peers_address(monkeypatch, finds):
    add = Roster.add

    def add_unchecked(self, follower):
        reachability = follower.info.reachability
        add(self, follower)
        follower.info.reachability = reachability

    monkeypatch.setattr(Roster, "add", add_unchecked)
    pin(monkeypatch, Node, "_last_followed", "")
    finds("a step that", seed=177)


def test_a_newcomer_that_dials_a_donors_old_address(monkeypatch, finds):
    monkeypatch.setattr(transfer, "is_reachable", is_dialable)
    finds("a step that", seed=1355)


def test_a_step_that_raises_after_its_mean_was_lost(monkeypatch, finds):
    monkeypatch.setattr(Scheduler, "_is_stale", lambda self, entry, offer: not entry.at_head)
    finds("whose mean was lost", seed=801)


def test_a_trainer_that_never_learns_that_its_run_has_ended(monkeypatch, finds):
    monkeypatch.setattr(Seeker, "exited_during_stall", ignore)
    finds("every trainer to exit", seed=227)


def test_a_leader_that_forgets_that_a_run_has_ended(monkeypatch, finds):
    monkeypatch.setattr(runs.TrainerRegistry, "_deserters", property(lambda _: {}, ignore), raising=False)
    finds("every trainer to exit", seed=647)


def test_an_optimizer_that_a_full_swarm_leaves_waiting(monkeypatch, finds):
    turn_away = runs._turn_away

    def refuse_only_offers(entry, reason):
        turn_away(entry, reason)
        entry.standing.ClearField("tally")

    monkeypatch.setattr(runs, "_turn_away", refuse_only_offers)
    finds("a refusal", seed=2555)


def test_a_newcomer_that_times_out_in_a_donors_queue(monkeypatch, finds):
    pin(monkeypatch, Download, "_is_in_line", False)
    finds("every first sync to succeed", seed=11)


def test_a_lost_mean_that_raises_though_another_round_would_come(monkeypatch, finds):
    has_run_out = Countdowns.has_run_out
    monkeypatch.setattr(Scheduler, "_is_stuck", lambda self, who, entry: who.waits_elsewhere(entry))
    monkeypatch.setattr(Countdowns, "has_run_out", lambda *given: given[1] == "lost" or has_run_out(*given))
    finds("whose mean was lost", seed=535)


def test_replicas_that_differ_after_a_lost_advertisement(monkeypatch, finds):
    finish, mark = Stepper.finish, Heads.mark

    def mark_without_lineage(self, run):
        mark(self, run)
        for entry in run.entries:
            entry.at_head |= entry.trainer.HasField("training") and not entry.trainer.training.lineage

    def apply_any_step(self, round, payload):
        result = round.wait()
        round.wait = lambda: result
        self._replica.history = round.plan.step.history
        return finish(self, round, payload)

    pin(monkeypatch, RemoteAttachment, "_published_serial", 2**63)
    monkeypatch.setattr(Heads, "mark", mark_without_lineage)
    monkeypatch.setattr(Stepper, "finish", apply_any_step)
    finds("differ under equal history ids", seed=225)


def test_a_kept_run_that_gives_way_to_a_longer_history_of_another_origin(monkeypatch, finds):
    pin(monkeypatch, ranking.Ranking, "guardian", None)
    finds("of another origin than the kept one", seed=61)


def test_a_leader_that_lets_an_ended_history_go_on(monkeypatch, finds):
    monkeypatch.setattr(ranking, "allows", lambda *_: True)
    finds("that a directive has ended", seed=241)


def test_a_last_trainer_that_leaves_before_the_keeper_has_its_steps(monkeypatch, finds):
    monkeypatch.setattr(Stepper, "hand_over", ignore)
    finds("was lost", seed=61)


def test_weights_that_are_replaced_without_a_word(monkeypatch, finds):
    monkeypatch.setattr(Losses, "before_adopting", ignore)
    finds("unwarned", seed=27)


def test_work_that_a_failed_round_loses_while_training_goes_on(monkeypatch, finds):
    monkeypatch.setattr(OverlappedChainWork, "_take_back", ignore)
    finds("are in no step and were not dropped", seed=7)
