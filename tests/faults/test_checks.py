"""The checks that every fault test and the chaos benchmark rest on do notice what they are for."""

import pytest

from benchmarks.chaos.contributions import Stamp, contribution, flaw_in, stamps_in, weight_of
from benchmarks.chaos.outcomes import Outcome, violations

STAMPS = [Stamp("ada", 99_999, 7), Stamp("bob", 5, 2), Stamp("hal", 31, 12_345)]
TOTAL = sum(weight_of(stamp.name) for stamp in STAMPS)


@pytest.fixture
def mean():
    parts = {stamp.name: contribution(stamp, 100, with_matrix=True) for stamp in STAMPS}
    return {key: sum(part[key] * (weight_of(name) / TOTAL) for name, part in parts.items()) for key in parts["ada"]}


def received(name, round_id, digest="same"):
    return Outcome(name, "", 0, round=round_id, digest=digest, contributions=["ada's first"])


def test_a_true_mean_shows_whose_calls_it_holds(mean):
    assert stamps_in(mean, TOTAL) == STAMPS
    assert flaw_in(mean, STAMPS, ["ada", "bob-2", "hal"]) == ""


def test_a_false_list_of_trainers_is_a_flaw(mean):
    assert "but names" in flaw_in(mean, STAMPS, ["ada", "bob"])


@pytest.mark.parametrize("error", [0.02, float("nan")])
@pytest.mark.parametrize("name", ["vector", "matrix"])
def test_one_wrong_value_is_a_flaw(mean, name, error):
    mean[name].view(-1)[-1] += error

    assert f"{name} is off" in flaw_in(mean, STAMPS, ["ada", "bob", "hal"])


def test_different_bytes_in_one_round_are_a_violation():
    (found,) = violations([received("ada", "1"), received("bob", "1", digest="other")])

    assert "round 1 differs" in found


def test_only_a_cut_off_trainer_may_see_a_contribution_in_another_round():
    def was_cut_off(call):
        return call.round == "2"

    assert violations([received("ada", "1"), received("bob", "2")])
    assert not violations([received("ada", "1"), received("bob", "2")], was_cut_off)
    assert violations([received("bob", "1"), received("bob", "2")], was_cut_off)
