"""Head starts over real gRPC."""

import functools
import math
from contextlib import closing

import pytest
import torch

from averager.exchange.exchange import Exchange
from averager.peer.remote_lanes import RemoteLane
from averager.peer.rounds import Rounds
from averager.swarm.member.head_starts import HeadStarts
from averager.swarm.member.member import Member
from averager_client import RoundTimeout
from tests.support import Swarm, average_together, filled, noise, start, together, wait_until

SHAPE = (200_000,)


@pytest.fixture
def plans(monkeypatch):
    """Those whose means have been handed to trainers."""
    plans, hand_over = [], Rounds._hand_over
    monkeypatch.setattr(Rounds, "_hand_over", lambda rounds, plan: (plans.append(plan), hand_over(rounds, plan)))
    return plans


def warm_up(trainers, plans):
    """Until every peer has a share: one that the leader has yet to dial back would cancel the forecast then."""

    def is_warm():
        average_together(trainers, [noise(*SHAPE) for _ in trainers])
        return plans[-1].was_forecast and len(plans[-1].shares) == len({c.peer for c in plans[-1].contributions})

    wait_until(is_warm, "a round has a head start")


def on_two_servers(swarm, **options):
    first = swarm.server()
    addresses = first.address, first.address, swarm.server(join=[first.address]).address
    return [swarm.trainer(peer=address, min_trainers=3, **options) for address in addresses]


@pytest.mark.parametrize("place", [lambda swarm, **options: swarm.trainers(3, **options), on_two_servers])
@pytest.mark.parametrize(("reduction", "expected"), [("mean", [5.1, 8, 2]), ("median", [3, 8, 2])])
def test_each_round_has_its_own_weights(swarm, plans, place, reduction, expected):
    warm_up(trainers := place(swarm, reduction=reduction), plans)
    for weights, mean in zip([(1, 1.5, 2.5), (0, 0, 7), (2, 2, 0)], expected, strict=True):
        tensors = filled(1, 3, 8, shape=SHAPE)
        results = average_together(trainers, tensors, weights)
        assert (plans[-1].was_forecast, results[0].total_weight, results[0].attempts) == (True, sum(weights), 1)
        assert [tensor.unique().item() for tensor in tensors] == pytest.approx([mean] * 3)


def test_powersgd_has_the_same_result_as_without(plans, monkeypatch):
    def means():
        rounds = [[noise(300, 200, seed=3 * step + place) for place in range(3)] for step in range(6)]
        with closing(Swarm()) as swarm:
            trainers = swarm.trainers(3, compression="powersgd:2")
            for tensors in rounds:
                average_together(trainers, tensors, [1, 2, 3])
        return rounds

    with_head_starts = means()
    assert [plan.was_forecast for plan in plans[-2:]] == [True, True]
    monkeypatch.setattr("averager.swarm.planning.forecasts.Forecasts.announce", lambda *_: None)
    torch.testing.assert_close(means(), with_head_starts, rtol=0, atol=0)
    assert not plans[-1].was_forecast


def test_values_that_left_under_a_forecast_and_timed_out_are_in_no_mean(swarm, plans):
    warm_up(trainers := swarm.trainers(3), plans)
    with pytest.raises(RoundTimeout) as caught:
        trainers[0].average(filled(100, shape=SHAPE), timeout=0.2)
    tensors = [[tensor] for tensor in filled(1, 3, 8, shape=SHAPE)]

    average_together(trainers, tensors)

    assert caught.value.maybe_counted  # its peer cannot know that the others have not called
    assert [own[0].unique().item() for own in tensors] == pytest.approx([4, 4, 4])


def test_a_server_frees_the_head_start_of_a_call_that_has_timed_out(swarm, plans, time_out):
    server, trainers = swarm.server(bandwidth=100_000), swarm.trainers(3)
    exchanges = server._peer._rounds._exchanges
    wait_until(lambda: average_together(trainers, filled(1, 3, 8, shape=SHAPE)) and plans[-1].was_forecast)
    wait_until(lambda: not exchanges)

    with pytest.raises(RoundTimeout):
        time_out(lambda: trainers[0].average(noise(*SHAPE)), once=lambda: bool(exchanges))

    wait_until(lambda: not exchanges, "the server has let go of it")


def test_a_head_start_may_end_in_the_update_that_begins_it(swarm, plans, monkeypatch):
    """As when a leader's own trainer offers just as a reducer's silence limit runs out."""
    warm_up(trainers := swarm.trainers(3, min_trainers=2), plans)
    leader, gone, offer = trainers[0]._link._peer.driver.node, trainers[2].status()["asked"], Member.offer

    def offer_and_lose_a_reducer(member, *arguments):
        offer(member, *arguments)
        if member is leader.member:
            leader.role.roster.drop(gone, "fell silent")

    monkeypatch.setattr(Member, "offer", offer_and_lose_a_reducer)
    with trainers[2].paused():
        assert average_together(trainers[:2], filled(1, 3, shape=SHAPE))[0].trainers == ("trainer0", "trainer1")


@pytest.mark.parametrize("declared", [[], [1, 1], [math.nan], [-1], [1e30]], ids=str)
def test_weights_that_cannot_be_used_cost_the_head_start_and_not_the_round(swarm, plans, monkeypatch, declared):
    warm_up(trainers := swarm.trainers(3), plans)
    culprit, open_lane, tensors = trainers[2].status()["asked"], RemoteLane.open, filled(1, 3, 8, shape=SHAPE)
    lost, disown = [], HeadStarts._disown

    def open_falsely(lane, weights):
        return open_lane(lane, declared if lane._header.sender == culprit else weights)

    monkeypatch.setattr(RemoteLane, "open", open_falsely)
    monkeypatch.setattr(HeadStarts, "_disown", lambda own, attempt: (lost.append(own), disown(own, attempt))[1])
    calls = [start(trainer.average, tensor) for trainer, tensor in zip(trainers[1:], tensors[1:], strict=True)]
    wait_until(lambda: len(set(lost)) == 2, "the sender and a reducer have given it up")

    assert {trainers[0].average(tensors[0]).attempts, *(call.result().attempts for call in calls)} == {1}
    assert not plans[-1].was_forecast
    assert [tensor.unique().item() for tensor in tensors] == pytest.approx([4, 4, 4])


def test_chunks_leave_before_the_last_trainer_has_called(swarm, plans, monkeypatch):
    warm_up(trainers := swarm.trainers(3), plans)
    senders, encode = set(), Exchange._encode
    monkeypatch.setattr(Exchange, "_encode", lambda own, *range_: (senders.add(own._me), encode(own, *range_))[1])
    calls = [start(trainer.average, noise(*SHAPE)) for trainer in trainers[1:]]

    wait_until(lambda: len(senders) == 2, "both have begun to upload")

    results = [trainers[0].average(noise(*SHAPE)), *(call.result() for call in calls)]
    assert len({result.round for result in results}) == 1
    assert plans[-1].was_forecast


def test_more_keys_at_once_than_a_leader_makes_forecasts_for(swarm, monkeypatch):
    monkeypatch.setattr("averager.limits.FORECASTS", 8)

    def rounds(trainer, value):
        for _ in range(4):
            tensors = filled(*range(value, value + 40))
            futures = [trainer.average_async(tensor, key=str(key)) for key, tensor in enumerate(tensors)]
            assert {future.result().attempts for future in futures} == {1}
            assert [tensor[0].item() for tensor in tensors] == list(range(1, 41))

    together(*map(functools.partial, [rounds] * 2, swarm.trainers(2), [0, 2]))
