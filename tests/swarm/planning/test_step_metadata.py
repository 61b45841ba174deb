"""The leader relays the versions of a step's metadata unread, and whoever receives them makes the same choice."""

import math

import pytest

from averager import limits
from averager.swarm.membership.runs import Run, TrainerEntry
from averager.swarm.planning.metadata_fallback import adapt_plan
from averager.swarm.planning.steps import combine_steps
from averager.wire import pb
from averager.wire.features import METADATA_VOTE
from averager.wire.step_metadata import StepMetadata, with_metadata_chosen


def with_rate(rate):
    return StepMetadata({"lr": rate}, {}).encode()


def plan_for(versions, reduction=pb.REDUCTION_MEAN):
    at_head = TrainerEntry(pb.Trainer(), pb.Standing(), host=None)
    steps = [pb.Step(note=version) for version in versions]
    return pb.Plan(step=combine_steps(steps, at_head, Run("default", [at_head])), reduction=reduction)


def test_the_leader_relays_bytes_that_it_could_not_read():
    assert plan_for([b"?", b"?"]).step == pb.Step(history={}, note=b"?")
    assert [(p.metadata, p.votes) for p in plan_for([b"a", b"b", b"b"]).step.proposals] == [(b"a", 1), (b"b", 2)]


def decided(versions, reduction=pb.REDUCTION_MEAN):
    """What newer trainers apply. The plan that they are sent must be within the limits."""
    plan = adapt_plan(plan_for(versions, reduction), [pb.Trainer(features=[METADATA_VOTE])])
    assert len(plan.step.proposals) <= limits.PROPOSALS
    assert sum(len(proposal.metadata) for proposal in plan.step.proposals) <= limits.PROPOSAL_BYTES
    return with_metadata_chosen(plan).step.note


def test_seniority_decides_among_more_versions_than_a_plan_holds():
    juniors = [with_rate(rate) for rate in range(2, 2 + limits.PROPOSALS)]
    assert decided([with_rate(1), *juniors, *juniors]) == with_rate(1)


def test_a_united_minority_does_not_outvote_a_majority_whose_bytes_differ():
    majority = [StepMetadata({"lr": 1}, {"batches": number}).encode() for number in range(40)]
    assert decided([with_rate(9)] * 16 + majority, pb.REDUCTION_MEDIAN) == majority[0]


def with_gaps(*gaps):
    return [StepMetadata({"lr": 1}, {}, sketch=[1, gap], frozen=[0, 0]).encode() for gap in gaps]


def test_a_majority_that_differs_by_coarse_rounding_outvotes_a_senior_that_has_drifted():
    assert decided(versions := with_gaps(0.5, 1e-3, 2e-3)) == versions[1]


def test_a_close_majority_comes_before_a_loose_one():
    assert decided(versions := with_gaps(1e-3, 1e-7, 2e-7)) == versions[1]


def test_large_versions_do_not_crowd_out_a_valid_one():
    large = [bytes([number]) * limits.PROPOSAL_BYTES for number in range(2)]
    assert decided([*large, with_rate(1)]) == with_rate(1)


@pytest.mark.parametrize(
    ("reduction", "versions", "chosen"),
    [
        pytest.param(pb.REDUCTION_MEAN, map(with_rate, [1, 2, 2]), 1, id="the first"),
        pytest.param(pb.REDUCTION_MEAN, [b"?", *map(with_rate, [math.nan, 3, 2])], 3, id="the first that is valid"),
        pytest.param(pb.REDUCTION_MEDIAN, map(with_rate, [1, 2, 2]), 2, id="the majority's"),
    ],
)
def test_trainers_choose_what_a_leader_chooses_for_the_first_release(reduction, versions, chosen):
    plan, newer = plan_for(versions, reduction), pb.Trainer(features=[METADATA_VOTE])

    assert adapt_plan(plan, [newer, newer]).step.proposals
    assert adapt_plan(plan, [newer, pb.Trainer()]) == with_metadata_chosen(plan)
    assert with_metadata_chosen(plan).step == pb.Step(history={}, note=with_rate(chosen))
