import statistics

import pytest

from averager import limits
from averager.wire import pb
from averager.wire.checks import check_chronicle
from averager.wire.chronicle import add_step, merged, rewind


def take_step(chronicle, weights, **metrics):
    plan = pb.Plan(attempt=str(chronicle.history.step), step=pb.Step(history=chronicle.history))
    plan.contributions.extend(pb.Contribution(trainer=id, name=id, weight=weight) for id, weight in weights.items())
    plan.step.metrics.extend(pb.Metric(name=name, mean=mean, samples=1) for name, mean in metrics.items())
    add_step(chronicle, plan)
    return chronicle


def test_a_long_curve_is_thinned_to_the_means_of_equal_stretches():
    chronicle = pb.Chronicle()
    for step in range(1, 1003):
        take_step(chronicle, {"a": 1}, loss=step**0.5)

    [curve] = chronicle.curves
    stretches = [range(first, min(first + 4, 1003)) for first in range(1, 1003, 4)]
    assert list(curve.steps) == [steps[-1] for steps in stretches]
    assert list(curve.means) == pytest.approx([statistics.fmean(s**0.5 for s in steps) for steps in stretches])
    check_chronicle(chronicle)


def test_going_back_cuts_the_curves_and_keeps_the_credits():
    chronicle = take_step(pb.Chronicle(), {"a": 5}, loss=1)
    earlier = pb.History.FromString(chronicle.history.SerializeToString())
    rewind(take_step(chronicle, {"a": 5}, loss=9), earlier)
    take_step(chronicle, {"a": 5}, loss=2)

    assert (list(chronicle.curves[0].means), dict(chronicle.credits)) == ([1, 2], {"a": 15})


def test_all_trainers_of_an_invite_share_its_credit_and_one_without_samples_gets_none():
    chronicle = take_step(pb.Chronicle(), {"1@ada": 5, "2@ada": 7, "lab": 3, "evaluator": 0})

    assert dict(chronicle.credits) == {"ada": 12, "lab": 3}


def test_after_a_partition_each_name_has_the_higher_of_its_totals():
    left, right = (take_step(pb.Chronicle(), {"a": 1, "b": 1}, loss=1) for _ in range(2))
    take_step(left, {"a": 10}, loss=2)
    take_step(right, {"b": 20}, loss=3)

    assert merged(left, right) == merged(right, left)
    assert dict(merged(left, right).credits) == {"a": 11, "b": 21}
    assert list(merged(left, right).curves[0].means) == [1, 3]


def test_it_never_outgrows_what_a_peer_accepts():
    chronicle = pb.Chronicle()
    for step in range(3):
        names = [f"{step} {number} {'𝔸' * 100}" for number in range(2000)]
        take_step(chronicle, dict.fromkeys(names, 1e15), **{name[:64]: 1e30 for name in names[:32]})

    assert (len(chronicle.credits), len(chronicle.curves)) == (limits.CREDITED_NAMES, limits.METRICS)
    check_chronicle(chronicle)
