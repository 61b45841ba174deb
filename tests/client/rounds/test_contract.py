"""What a trainer can count on, whether its peer is embedded or a server that it shares with others."""

import asyncio

import pytest
import torch

from averager_client import ConfigError, MismatchError, NonFiniteError, PeerError, RoundTimeout, RunEnded
from tests.support import (
    average_together,
    filled,
    noise,
    start,
    together,
    wait_until,
    wait_until_offered,
    wait_until_told,
)

NEVER = 1e6  # a patience that no test outlasts


def values(tensors):
    """The one value that each tensor is filled with."""
    return [tensor.unique().item() for tensor in tensors]


def test_everyone_gets_the_weighted_mean_and_the_same_account_of_it(any_swarm):
    tensors = filled(1, 3, 8)

    results = average_together(any_swarm.trainers(3), tensors, weights=[1, 1, 2])

    assert values(tensors) == [5, 5, 5]
    assert len({result.round for result in results}) == 1
    for result in results:
        assert result.trainers == ("trainer0", "trainer1", "trainer2")
        assert (result.total_weight, result.missed, result.attempts) == (4, 0, 1)


def test_each_round_has_its_own_id_and_mean(any_swarm):
    trainers, ids = any_swarm.trainers(2), set()
    for number in range(10):
        tensors = filled(number, number + 2)
        first, _ = average_together(trainers, tensors)
        assert values(tensors) == [number + 1] * 2
        ids.add(first.round)

    assert len(ids) == 10


def test_tensors_are_matched_by_name_in_any_order(any_swarm):
    one, ten, three, thirty = filled(1, 10, 3, 30)
    average_together(any_swarm.trainers(2), [{"a": one, "b": ten}, {"b": thirty, "a": three}])
    assert values([one, three, ten, thirty]) == [2, 2, 20, 20]


def test_a_tensor_beyond_grpcs_message_limit_is_averaged(any_swarm):
    base = noise(2500, 1001)
    tensors = [base.clone(), (3 * base).T.contiguous().T]

    average_together(any_swarm.trainers(2), tensors)

    torch.testing.assert_close(tensors[0], 2 * base)
    assert torch.equal(*tensors)


def test_thousands_of_tensors_are_averaged(any_swarm):
    first, second = torch.arange(2500.0), torch.arange(2500.0) + 2
    average_together(any_swarm.trainers(2), [first.unbind(), second.unbind()])
    assert torch.equal(first, torch.arange(2500.0) + 1)
    assert torch.equal(first, second)


def test_weight_zero_counts_as_present_and_only_receives(any_swarm):
    tensors = filled(5, torch.nan)

    results = average_together(any_swarm.trainers(2), tensors, weights=[2, 0])

    assert values(tensors) == [5, 5]
    assert [(result.trainers, result.total_weight) for result in results] == [(("trainer0",), 2)] * 2


def test_no_weight_is_too_light_or_too_heavy_to_sum(any_swarm):
    trainers = any_swarm.trainers(2)
    for weight, value in [(1e15, 2.0**125), (1e-15, 2.0**-120)]:
        tensors = filled(value, 3 * value)
        average_together(trainers, tensors, weights=[weight, weight])
        assert values(tensors) == [2 * value] * 2


def test_all_weights_zero_is_an_error_for_everyone(any_swarm):
    tensors = filled(1, 3)
    calls = [start(t.average, own, weight=0) for t, own in zip(any_swarm.trainers(2), tensors, strict=True)]

    for call in calls:
        with pytest.raises(ConfigError, match="weight 0"):
            call.result()
    assert values(tensors) == [1, 3]


def test_keys_are_independent_sequences(any_swarm):
    first, second = any_swarm.trainers(2)
    gradients, losses = filled(1, 3), filled(10, 30, shape=())
    pending = first.average_async(gradients[0])

    average_together([first, second], losses, key="loss")
    assert not pending.done()
    together(pending.result, lambda: second.average(gradients[1]))

    assert values(gradients + losses) == [2, 2, 20, 20]


def test_runs_share_a_swarm_and_nothing_else(any_swarm):
    trainers = any_swarm.trainers(2, "red") + any_swarm.trainers(2, "blue")
    tensors = filled(1, 3) + filled(10, 30, shape=(2, 2))

    results = average_together(trainers, tensors)

    assert values(tensors) == [2, 2, 20, 20]
    assert results[0].round != results[2].round


def test_trainers_with_one_name_are_both_counted_and_told_apart(any_swarm):
    trainers, tensors = any_swarm.trainers(2, name="copied"), filled(1, 3)

    result, _ = average_together(trainers, tensors)

    assert values(tensors) == [2, 2]
    assert result.trainers == ("copied", "copied-2")
    assert sorted(t["name"] for t in trainers[0].status()["runs"]["default"]["trainers"]) == ["copied", "copied-2"]


def test_seeds_differ_and_suit_any_generator(any_swarm):
    seeds = {trainer.seed for trainer in any_swarm.trainers(2, name="copied")}
    assert len(seeds) == 2
    assert all(0 <= seed < 2**32 for seed in seeds)


def test_the_largest_min_trainers_holds(any_swarm):
    content = any_swarm.trainer(min_trainers=1, patience=0)
    any_swarm.trainer(min_trainers=3)
    wait_until_told(content, "needs 3 trainers")


def test_a_round_waits_for_everyone_within_the_largest_patience(any_swarm):
    hasty, slow = any_swarm.trainer(min_trainers=1, patience=0), any_swarm.trainer(min_trainers=1, patience=NEVER)
    tensors = filled(1, 3)
    pending = hasty.average_async(tensors[0])
    wait_until_offered(slow)

    together(pending.result, lambda: slow.average(tensors[1]))

    assert values(tensors) == [2, 2]


def test_a_late_trainer_is_left_out_and_told_how_many_rounds_it_missed(any_swarm):
    first, second, late = any_swarm.trainers(3, min_trainers=2, patience=0)
    average_together([first, late], filled(1, 3))
    for _ in range(3):
        assert average_together([first, second], filled(1, 3))[0].trainers == ("trainer0", "trainer1")

    results = average_together([first, late], filled(1, 3))

    assert [result.missed for result in results] == [0, 3]


def test_a_paused_trainer_is_not_waited_for_until_its_outermost_pause_ends(any_swarm):
    working, resting = any_swarm.trainers(2, min_trainers=1, patience=NEVER)
    with resting.paused():
        with resting.paused():
            pass
        assert working.average(filled(1)).trainers == ("trainer0",)

    wait_until(lambda: not any(t["paused"] for t in working.status()["runs"]["default"]["trainers"]))
    assert average_together([working, resting], filled(1, 3))[0].trainers == ("trainer0", "trainer1")


def test_a_trainer_with_nan_is_told_which_tensor_and_not_waited_for(any_swarm):
    *healthy, sick = any_swarm.trainers(3, min_trainers=2, patience=NEVER)
    tensors, bad = filled(1, 3, shape=(2,)), torch.tensor([torch.nan, 5])

    with pytest.raises(NonFiniteError, match="'w' holds nan"):
        sick.average({"w": bad})
    average_together(healthy, [{"w": tensor} for tensor in tensors])

    assert values(tensors) == [2, 2]
    torch.testing.assert_close(bad, torch.tensor([torch.nan, 5]), equal_nan=True)
    assert len(average_together([*healthy, sick], filled(1, 2, 3))[0].trainers) == 3


def test_the_odd_shape_is_refused_by_name_and_the_others_go_on(any_swarm):
    odd, *others = any_swarm.trainers(3, min_trainers=2, patience=NEVER)
    tensors, longer = filled(1, 3, shape=(100, 5)), torch.full((101, 5), 8.0)
    others_round = start(average_together, others, [{"w": tensor} for tensor in tensors])
    wait_until_offered(odd, count=2)

    with pytest.raises(MismatchError, match=r"'w' has shape \(101, 5\) here, and \(100, 5\) there"):
        odd.average({"w": longer})

    others_round.result()
    assert values([*tensors, longer]) == [2, 2, 8]


def test_of_two_that_disagree_the_later_joiner_is_refused_and_may_try_again(any_swarm):
    earlier, later = any_swarm.trainers(2)
    tensors = filled(1, 3)
    pending = earlier.average_async({"w": tensors[0]})

    with pytest.raises(MismatchError, match=r"'extra' of shape \(1,\) is here only"):
        later.average({"w": tensors[1], "extra": torch.ones(1)})
    together(pending.result, lambda: later.average({"w": tensors[1]}))

    assert values(tensors) == [2, 2]


def test_a_call_that_timed_out_changes_nothing_and_is_not_counted_later(any_swarm):
    trainers, abandoned, tensors = any_swarm.trainers(2, timeout=0.05), filled(100), filled(1, 3)

    with pytest.raises(RoundTimeout, match=r"within 0\.05 s") as caught:
        trainers[0].average(abandoned)
    average_together(trainers, tensors, timeout=60)

    assert not caught.value.maybe_counted
    assert values(abandoned + tensors) == [100, 2, 2]


def test_async_averages_a_snapshot_and_writes_only_in_the_first_result(any_swarm):
    first, second = any_swarm.trainers(2)
    tensors = filled(1, 3)

    pending = first.average_async(tensors[0])
    tensors[0].fill_(100)
    second.average(tensors[1])
    wait_until(pending.done)
    assert values(tensors) == [100, 2]

    result = pending.result()
    assert values(tensors) == [2, 2]

    tensors[0].fill_(7)
    assert pending.result() == result
    assert values(tensors) == [7, 2]


def test_a_round_in_flight_holds_its_key_and_outlives_an_impatient_result(any_swarm):
    first, second = any_swarm.trainers(2)
    tensors = filled(1, 3)
    pending = first.average_async(tensors[0])

    with pytest.raises(ConfigError, match="already in flight"):
        first.average(filled(100))
    with pytest.raises(RoundTimeout, match="still running"):
        pending.result(timeout=0)
    together(pending.result, lambda: second.average(tensors[1]))

    assert values(tensors) == [2, 2]


async def test_trainers_can_be_driven_from_the_callers_own_event_loop(any_swarm):
    tensors = filled(1, 3)
    futures = [t.average_async(own) for t, own in zip(any_swarm.trainers(2), tensors, strict=True)]

    await asyncio.gather(*(asyncio.to_thread(future.result) for future in futures))

    assert values(tensors) == [2, 2]


@pytest.mark.parametrize("leaver", [0, 1], ids=["founder", "joiner"])
def test_the_run_ends_when_too_few_are_left(any_swarm, leaver):
    trainers, tensors = any_swarm.trainers(2, patience=0.05), filled(1)
    pending = trainers[1 - leaver].average_async(tensors)

    trainers[leaver].close()

    with pytest.raises(RunEnded, match=f"'trainer{leaver}' left"):
        pending.result()
    assert values(tensors) == [1]


def test_a_newcomer_revives_a_run_that_had_ended(any_swarm):
    stayer, leaver = any_swarm.trainers(2, patience=0)
    leaver.close()
    with pytest.raises(RunEnded):
        stayer.average(filled(1))

    result, _ = average_together([stayer, any_swarm.trainer()], filled(1, 3))

    assert result.trainers == ("trainer0", "trainer2")


def test_the_rest_go_on_after_the_founder_leaves(any_swarm):
    founder, *rest = any_swarm.trainers(3, min_trainers=2, patience=NEVER)
    average_together([founder, *rest], filled(1, 2, 3))
    founder.close()

    average_together(rest, tensors := filled(1, 3))

    assert values(tensors) == [2, 2]


def test_leaving_right_after_a_round_takes_it_from_nobody(any_swarm):
    def last_round(trainer, tensor):
        with trainer:
            trainer.average(tensor)

    tensors = filled(1, 3, 8, shape=(500_000,))
    for call in [start(last_round, *entry) for entry in zip(any_swarm.trainers(3), tensors, strict=True)]:
        call.result()

    torch.testing.assert_close(tensors, filled(4, 4, 4, shape=(500_000,)))


def test_closing_ends_a_wait_and_refuses_later_calls(any_swarm):
    trainer, tensors = any_swarm.trainer(), filled(1)
    waiting = start(trainer.average, tensors)
    wait_until_offered(trainer)

    trainer.close()
    trainer.close()

    for call in (waiting.result, trainer.status, lambda: trainer.average(tensors)):
        with pytest.raises(PeerError, match="closed"):
            call()
    assert values(tensors) == [1]


def test_an_idle_partner_is_named(any_swarm):
    trainer, _ = any_swarm.trainers(2)
    wait_until_told(trainer, "'trainer1' has not called average")


def test_a_misspelt_run_is_pointed_to_the_right_one(any_swarm):
    any_swarm.trainer("resnet")
    wait_until_told(any_swarm.trainer("resnte"), "Did you mean 'resnet'")


def test_a_partner_on_another_key_is_named(any_swarm):
    trainer, partner = any_swarm.trainers(2)
    partner.average_async(filled(1), key="loss")
    wait_until_told(trainer, "'trainer1' is waiting on key 'loss'")
