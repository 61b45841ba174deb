"""DiLoCo with `fragments`, `target_batch_size` and top-k."""

import functools

import pytest
import torch
from torch import nn

from averager.replica import journal
from averager.replica.fragments import fragment_at
from averager_client import ConfigError, DiLoCo, MismatchError, RoundTimeout
from tests.client.optim.learners import (
    BATCH,
    WIDTH,
    Dial,
    alone,
    assert_same,
    batch,
    miss,
    normed,
    plain_sgd,
    seeded,
    through_a_file,
    train,
)
from tests.client.optim.streams import PLAIN_OUTER, adder, agreed, assert_agreed, dials, shown
from tests.support import start, together

CODECS = ["fp32", "int4", "topk:3%", "powersgd:1"]


def push_together(learners, gradients):
    together(*(functools.partial(own.push, gradient) for own, gradient in zip(learners, gradients, strict=True)))


def test_tensors_are_dealt_largest_first_to_the_lightest_fragment():
    tensors = {name: torch.empty(size) for name, size in zip("abcdef", [1, 5, 0, 3, 3, 0], strict=True)}
    assert ["".join(fragment_at(step, tensors, 3)) for step in range(4)] == ["b", "ad", "cef", "b"]
    assert [len(fragment_at(step, tensors, 6)) for step in range(6)] == [1] * 6


def test_fragments_take_turns_and_each_keeps_its_progress_until_then(any_swarm):
    learners = [adder(averager, local_steps=4, fragments=2) for averager in any_swarm.trainers(2)]
    for _ in range(2):
        push_together(learners, [1, 3])
    assert [shown(learner) for learner in learners] == [{"a": 4, "b": 2, "c": 2}, {"a": 4, "b": 6, "c": 6}]
    assert agreed(learners[1]) == {"a": 4, "b": 0, "c": 0}
    for _ in range(2):
        push_together(learners, [1, 3])
    assert [shown(learner) for learner in learners] == [{"a": 6, "b": 8, "c": 8}, {"a": 10, "b": 8, "c": 8}]
    assert (learners[0].optimizer.swarm_step, learners[0].optimizer.samples_seen) == (2, 8 * BATCH)


def test_local_steps_need_not_divide_evenly_and_the_schedule_counts_them(swarm):
    schedule = functools.partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step))
    learner, steps = alone(swarm, kind=DiLoCo, local_steps=5, fragments=3, schedule=schedule), []
    for index in range(10):
        learner.step(batch(index))
        steps.append(learner.optimizer.swarm_step)
    assert steps == [1, 1, 2, 2, 3, 4, 4, 5, 5, 6]
    assert learner.lr == pytest.approx(0.1 / 11)


@pytest.mark.parametrize("by_snapshot", [False, True])
@pytest.mark.parametrize("compression", CODECS)
def test_a_trainer_that_has_missed_steps_catches_up(swarm, received, monkeypatch, compression, by_snapshot):
    if by_snapshot:
        monkeypatch.setattr(journal, "CAPACITY_BYTES", 0)
    steady, absent = (alone(swarm, kind=DiLoCo, local_steps=2, fragments=2, compression=compression) for _ in range(2))
    train([steady, absent], 3)
    miss(absent, [steady], 3, first=3)
    absent.optimizer.sync()
    assert received == (["snapshot"] if by_snapshot else ["step"] * 3)
    train([steady, absent], 2, first=6)
    assert_agreed(steady, absent)


def test_missing_a_step_loses_no_progress_but_missing_more_than_a_cycle_drops_it(swarm):
    steady, absent = (adder(swarm.trainer(min_trainers=1, patience=60), local_steps=4, fragments=2) for _ in range(2))

    def go_without(steps):
        absent.push(100)
        with absent.averager.paused():
            for _ in range(2 * steps):
                steady.push(1)
        absent.optimizer.sync()

    go_without(1)
    assert shown(absent) == {"a": 102, "b": 100, "c": 100}
    go_without(2)
    assert shown(absent) == agreed(steady) == {"a": 6, "b": 4, "c": 4}


def test_a_step_that_times_out_is_offered_again_with_what_came_after(swarm):
    eager, late = (adder(swarm.trainer(), local_steps=2, fragments=2) for _ in range(2))
    eager.averager._trainer.timeout_seconds = 0.3
    with pytest.raises(RoundTimeout):
        eager.push(1)
    eager.averager._trainer.timeout_seconds = 60
    push_together([eager, late], [2, 6])
    assert agreed(late)["a"] == pytest.approx((2 * 3 + 6) / 3)
    assert late.optimizer.samples_seen == 3 * BATCH


@pytest.mark.parametrize("stop", [2, 3])
@pytest.mark.parametrize("compression", CODECS)
def test_a_resumed_trainer_goes_on_exactly(swarm, compression, stop):
    options = {"kind": DiLoCo, "local_steps": 4, "fragments": 2, "compression": compression}
    first, resumed = alone(swarm, run="first", **options), alone(swarm, run="resumed", **options)
    train([first], stop)
    resumed.optimizer.load_state_dict(through_a_file(first))
    for learner in first, resumed:
        train([learner], 7, first=stop)
    assert_same(first.model.state_dict(), resumed.model.state_dict())


def test_progress_in_a_checkpoint_is_not_sent_again_once_the_run_has_gone_on(swarm):
    learners = [adder(swarm.trainer(min_trainers=1, patience=60), local_steps=4, fragments=2) for _ in range(2)]
    push_together(learners, [1, 1])
    saved = through_a_file(learners[1])
    push_together(learners, [1, 1])
    learners[1].optimizer.load_state_dict(saved)
    learners[1].optimizer.sync()
    assert shown(learners[1]) == {"a": 2, "b": 0, "c": 0}


def test_half_of_what_topk_leaves_out_stays_in_the_trainers_own_weights(swarm):
    learner = alone(swarm, Dial(4096), plain_sgd, kind=DiLoCo, local_steps=1, overlap=True, compression="topk:3%")
    learner.push(-1)
    learner.optimizer.sync()
    saved = through_a_file(learner)
    assert saved["shared"]["weights"]["value"].tolist() == [1] * 120 + [0] * 3976
    assert saved["own"]["tensors"]["value"].tolist() == [1] * 120 + [0.5] * 3976
    assert saved["compressor"]["keys"]["(optimizer)"]["errors"]["value"].tolist() == [0] * 120 + [-0.5] * 3976


def test_a_checkpoint_with_other_fragments_is_refused(swarm):
    whole, halves = (adder(swarm.trainer(run), local_steps=2, fragments=len(run)) for run in ("a", "ab"))
    for saver, loader, count in (whole, halves, 1), (halves, whole, 2):
        with pytest.raises(MismatchError, match=f"saved with fragments={count}"):
            loader.optimizer.load_state_dict(through_a_file(saver))


def test_powersgds_error_buffers_stay_small_when_fragments_differ_in_weight(swarm):
    model = seeded(lambda: nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 4)))
    learner = alone(swarm, model, local_steps=3, fragments=2, compression="powersgd:1", **PLAIN_OUTER)
    train([learner], 60)
    (state,) = learner.optimizer.state_dict()["compressor"]["keys"].values()
    assert len(state["errors"]) == 2
    assert max(error.norm() for error in state["errors"].values()) < 10
    learner.optimizer.load_state_dict(through_a_file(learner))
    assert_same(learner.optimizer.state_dict()["compressor"]["keys"], {"(optimizer)": state})


@pytest.mark.parametrize("options", [{"fragments": 2}, {"target_batch_size": 4 * BATCH}], ids=str)
def test_a_trainer_recovers_from_weights_that_are_not_finite(swarm, caplog, options):
    learner = alone(swarm, kind=DiLoCo, local_steps=4, **options)
    train([learner], 5)
    learner.model[2].weight.data[0, 0] = torch.inf
    train([learner], 5, first=5)
    assert caplog.text.count("its weights are not finite") == 1
    assert learner.optimizer.samples_seen >= 8 * BATCH
    assert all(parameter.isfinite().all() for parameter in learner.model.parameters())


def test_a_missed_step_does_not_move_running_statistics_twice(swarm):
    steady, absent = (alone(swarm, normed(), kind=DiLoCo, local_steps=8, fragments=2) for _ in range(2))
    train([steady, absent], 3)
    miss(absent, [steady], 1, first=3)
    absent.optimizer.sync()
    assert_same(dict(absent.model.named_buffers()), dict(steady.model.named_buffers()))


def test_with_a_target_a_fast_trainer_does_more_of_each_step(swarm):
    options = {"local_steps": 2, "fragments": 2, "target_batch_size": 8 * BATCH}
    fast, slow = (adder(averager, **options) for averager in swarm.trainers(2))
    for _ in range(3):
        fast.push(1)
    assert fast.optimizer.swarm_step == 0
    together(lambda: fast.push(1), lambda: [slow.push(14) for _ in iter(lambda: slow.optimizer.swarm_step, 1)])
    assert fast.optimizer.samples_seen in (5 * BATCH, 6 * BATCH)
    assert_agreed(fast, slow)


@pytest.mark.parametrize(
    ("compression", "given", "expected"),
    [("int4", {}, (0.7, 0.9)), ("topk:3%", {}, (1, 0)), ("topk:3%", {"outer_lr": 0.7}, (0.7, 0))],
)
def test_topk_has_outer_defaults_of_its_own(swarm, compression, given, expected):
    learner = alone(swarm, dials(), kind=DiLoCo, local_steps=1, compression=compression, **given)
    learner.push(10)
    lr, momentum = expected
    assert shown(learner)["c"] == pytest.approx(-lr * (1 + momentum))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"fragments": 0}, "fragments must be"),
        ({"fragments": 3, "local_steps": 2}, "at least as many local_steps"),
        ({"fragments": 4}, "at least as many trainable tensors, found 3"),
        ({"overlap": "perhaps"}, "overlap must be"),
        ({"target_batch_size": 0}, "target_batch_size must be"),
    ],
)
def test_settings_that_cannot_work_are_refused(swarm, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        adder(swarm.trainer(), **options)


def test_trainers_must_agree_on_the_fragments(swarm):
    *alike, odd = (adder(swarm.trainer(patience=60), local_steps=p, fragments=p) for p in (2, 2, 3))
    calls = [start(learner.push, 1) for learner in alike]
    with pytest.raises(MismatchError, match="fragments=3"):
        odd.push(1)
    together(*(call.result for call in calls))


def test_newcomers_go_on_while_all_veterans_are_paused(swarm):
    veteran = adder(swarm.trainer(min_trainers=1), local_steps=2, fragments=2)
    veteran.push(1)
    with veteran.averager.paused():
        newcomer = adder(swarm.trainer(min_trainers=1), local_steps=2, fragments=2)
        newcomer.optimizer.sync()
        newcomer.push(5)
    assert agreed(newcomer) == {"a": 1, "b": 5, "c": 5}
