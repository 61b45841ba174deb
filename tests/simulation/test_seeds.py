"""Hundreds of seeds, and proof that the seeds of nodes can fail."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from averager.swarm.member.member import Member
from averager.swarm.membership.roster import Roster
from averager.swarm.node import Node
from averager.swarm.planning.attempts import Attempts
from averager.swarm.roles.follower import Follower
from averager.swarm.state import pace
from averager.swarm.state.ledger import Ledger
from tests.simulation.__main__ import replay
from tests.simulation.guarantees import Violation
from tests.simulation.seeds import failure_of
from tests.simulation.world import World

SEEDS = 300
BATCH = 20
MOST_SEEDS_TO_FIND_A_BUG = 500


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_guarantees_hold_and_the_swarm_heals(first):
    failures = [failure for seed in range(first, first + BATCH) if (failure := failure_of(seed))]
    assert not failures, "\n".join(failures)


def test_they_do_so_when_reports_and_the_leader_are_paced_as_in_a_large_swarm(monkeypatch):
    monkeypatch.setattr(pace, "_FREE_LINES", 0)
    monkeypatch.setattr(pace, "_SECONDS_A_LINE", 0.002)
    failures = [failure for seed in range(SEEDS, SEEDS + 2 * BATCH) if (failure := failure_of(seed))]
    assert not failures, "\n".join(failures)


def run_python(*arguments, hash_seed="0"):
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, *arguments], cwd=root, env=environment, text=True)


def test_a_seed_tells_the_same_story_in_any_process():
    script = "from tests.simulation.__main__ import replay\nfor seed in range(12): replay(seed, traces_messages=True)"
    one, other = (run_python("-c", script, hash_seed=hash_seed) for hash_seed in "12")
    assert "received round" in one
    assert "Caught up from" in one
    assert one == other


def test_the_swarm_logic_runs_without_torch():
    assert run_python("-c", "import sys, tests.simulation.chaos; print('torch' in sys.modules)") == "False\n"


def first_violation(every=2):
    """Empty if no seed finds the bug."""
    failures = (failure_of(seed) for seed in range(0, every * MOST_SEEDS_TO_FIND_A_BUG, every))
    return next((failure for failure in failures if failure and "Violation" in failure), "")


def test_catches_a_commit_before_everyone_has_staged(monkeypatch):
    def anyone_has_staged(self, attempt):
        return len(self.unstaged(attempt)) < len(attempt.contributors)

    monkeypatch.setattr(Attempts, "_survivors_have_staged", anyone_has_staged)
    assert first_violation()


def test_catches_a_new_leader_that_aborts_what_it_inherits(monkeypatch):
    verdict = Attempts._verdict

    def abort_adopted(self, attempt):
        if (found := verdict(self, attempt)) and attempt.adopted:
            found.commit = False
        return found

    monkeypatch.setattr(Attempts, "_verdict", abort_adopted)
    assert first_violation(every=8)  # the stories of recovery


def deliver_a_deposed_leaders_plan(world):
    machines = [world.add(name, join="a") for name in "abc"]
    for machine in machines:
        world.start(machine)
    world.expect("one swarm", world.is_one_swarm, within=1)
    _, *others = world.trainers_on(*machines)
    world.at_next("plan", world.isolate)
    world.at_next("plan", world.freeze)
    world.expect("the others to go on", lambda: all(trainer.results for trainer in others), within=10)
    world.mend()
    world.expect("more rounds", lambda: all(len(trainer.results) > 3 for trainer in others), within=10)


def test_catches_a_follower_that_obeys_an_old_stream(monkeypatch):
    def any_link(self, link):
        return self.role if isinstance(self.role, Follower) else None

    deliver_a_deposed_leaders_plan(World())
    monkeypatch.setattr(Node, "_following_on", any_link)
    with pytest.raises(Violation, match="more rounds"):
        deliver_a_deposed_leaders_plan(World())


def test_catches_a_leader_that_forgets_what_was_counted(monkeypatch):
    monkeypatch.setattr(Ledger, "has_counted", lambda *_: False)
    assert first_violation()


def test_catches_a_timeout_that_denies_being_counted(monkeypatch):
    monkeypatch.setattr(Member, "maybe_counted", lambda *_: False)
    assert "was said not to be counted" in first_violation()


def test_catches_a_new_leader_that_writes_off_the_living(monkeypatch):
    monkeypatch.setattr(Roster, "_has_died", lambda *_: True)
    assert "alive and connected" in first_violation()


def test_a_failure_says_how_to_replay_it(monkeypatch, capsys):
    monkeypatch.setattr(Attempts, "_survivors_have_staged", lambda *_: False)

    assert "python -m tests.simulation --replay 8" in failure_of(8)
    assert replay(8, traces_messages=False) == 1
    printed = capsys.readouterr().out
    assert "Leading, in term 1" in printed
    assert "a result for every trainer" in printed
