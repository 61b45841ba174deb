"""`overlap=True`. One thread drives several trainers here, which it could not if `step()` waited for a round."""

import copy
import functools
import threading
from types import SimpleNamespace

import pytest
import torch

from averager.errors import Behind
from averager_client import ConfigError, DiLoCo, RoundTimeout, SwarmOptimizer
from averager_client._rounds.round import Round
from tests.client.optim.learners import (
    BATCH,
    Dial,
    Learner,
    Loop,
    adamw,
    alone,
    assert_follows,
    assert_identical,
    assert_same,
    batch,
    mlp,
    normed,
    plain_sgd,
    through_a_file,
    train,
)
from tests.client.optim.streams import PLAIN_OUTER, adder, agreed, arrive, assert_agreed, settle, shown
from tests.support import average_together, start, together, wait_until, wait_until_offered

STREAMING = PLAIN_OUTER | {"local_steps": 4, "fragments": 2, "overlap": True}
BOTH = pytest.mark.parametrize("options", [STREAMING, {"overlap": True}], ids=["DiLoCo", "SwarmOptimizer"])


def pair(swarm, **options):
    return [adder(averager, overlap=True, **options) for averager in swarm.trainers(2)]


def test_the_mean_arrives_under_what_was_learnt_meanwhile(any_swarm):
    early, late = pair(any_swarm, local_steps=2)
    for gradient in 1, 2, 10:
        early.push(gradient)
    assert (shown(early)["a"], agreed(early)["a"], early.optimizer.swarm_step) == (13, 0, 0)
    late.push(2)
    late.push(3)
    settle(early, late)
    assert (shown(early)["a"], shown(late)["a"], agreed(early)["a"]) == (14, 4, 4)
    assert early.optimizer.samples_seen == 4 * BATCH


def test_step_waits_only_when_the_next_fragment_is_due_and_a_timeout_loses_nothing(swarm):
    early, late = pair(swarm, local_steps=4, fragments=2)
    for _ in range(3):
        early.push(1)
    early.averager._trainer.timeout_seconds = 0.2
    with pytest.raises(RoundTimeout, match="has not called step"):
        early.push(1)
    early.averager._trainer.timeout_seconds = 60
    late.push(3)
    late.push(3)
    early.push(1)
    late.push(3)
    late.push(3)
    settle(early, late)
    assert agreed(late) == pytest.approx({"a": 4, "b": (3 * 5 + 2 * 12) / 5, "c": (3 * 5 + 2 * 12) / 5})
    assert shown(early)["a"] == 4 + 3


def test_gradients_are_exactly_one_step_stale_under_a_schedule_set_by_hand(any_swarm):
    learners = [Learner(averager, inner=adamw, overlap=True) for averager in any_swarm.trainers(2)]
    reference, stale = Loop(inner=adamw), Loop(inner=adamw)
    for step in range(5):
        for index, learner in enumerate(learners):
            learner.optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
            learner.step(batch(step, index))
        stale.backward(torch.cat([batch(step, index) for index in range(2)]))
        stale.model.load_state_dict(reference.model.state_dict())
        for own, other in zip(reference.model.parameters(), stale.model.parameters(), strict=True):
            own.grad = other.grad
        reference.optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
        reference.optimizer.step()
    settle(*learners)
    assert_follows(reference, *learners)
    assert_identical(*learners)


def test_a_median_leaves_out_a_wild_change_but_not_what_came_after_it(swarm):
    learners = [adder(averager, local_steps=2, overlap=True) for averager in swarm.trainers(3, reduction="median")]
    for gradient in 1000, 1000, 10:
        learners[0].push(gradient)
    for learner, gradient in zip(2 * learners[1:], [1, 2, 1, 2], strict=True):
        learner.push(gradient)
    settle(*learners)
    assert [shown(learner)["a"] for learner in learners] == [14, 4, 4]


def test_batches_are_gathered_while_a_step_travels(swarm):
    options = {"overlap": True, "target_batch_size": 2 * BATCH}
    early, late = (Learner(averager, Dial(), plain_sgd, **options) for averager in swarm.trainers(2))
    for gradient in 1, 3, 10:
        early.push(gradient)
    late.push(6, samples=2 * BATCH)
    settle(early, late)
    assert (early.model.value.item(), early.optimizer.samples_seen) == (-4, 4 * BATCH)
    early.push(20)
    late.push(1, samples=2 * BATCH)
    settle(early, late)
    assert (early.model.value.item(), early.optimizer.samples_seen) == (-12, 8 * BATCH)


@BOTH
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("compression", ["fp16", "int4", "topk:3%", "powersgd:1"])
def test_all_agree_under_every_codec_and_with_buffers(swarm, options, compression, offload):
    averagers = swarm.trainers(2, compression=compression, reduction="clipped")
    models = [torch.nn.Sequential(normed()[0], mlp()).to(dtype) for dtype in (torch.float32, torch.bfloat16)]
    learners = [
        Learner(a, model, adamw, offload=offload, **options) for a, model in zip(averagers, models, strict=True)
    ]
    before = learners[0].loss(copy.deepcopy(models[0]), batch(0)).item()
    train(learners, 12)
    settle(*learners)
    assert learners[0].optimizer.swarm_step == (6 if "kind" in options else 12)
    assert_same(*([learner.shared[part] for part in ("history", "weights", "outer")] for learner in learners))
    with learners[0].optimizer.shared_weights():
        assert learners[0].loss(models[0], batch(0)).item() < before


@BOTH
def test_running_statistics_keep_what_they_have_seen_during_a_step(swarm, options):
    learner, reference = alone(swarm, normed(), **options), Loop(normed())
    train([learner], 8, reference=reference)
    settle(learner)
    torch.testing.assert_close(dict(learner.model.named_buffers()), dict(reference.model.named_buffers()))


def test_weights_that_the_script_clamps_are_no_drift(swarm, received):
    learners = [Learner(averager, overlap=True) for averager in swarm.trainers(2)]
    for step in range(3):
        for index, learner in enumerate(learners):
            learner.step(batch(step, index))
            learner.model[0].weight.data.clamp_(-0.05, 0.05)
    settle(*learners)
    assert received == []
    assert_identical(*learners)


@pytest.fixture
def lose_mean(monkeypatch):
    """The next round of that learner ends as if its peer had missed the mean, once the other has applied it."""

    def install(learner, other):
        wait = Round.wait

        def lose(round):
            result = wait(round)
            if round._link is learner.averager._link:
                monkeypatch.setattr(Round, "wait", wait)
                other_is_further.wait()
                raise Behind("the run has moved on")
            return result

        def find_out():
            settle(other)
            other_is_further.set()
            settle(learner)

        other_is_further = threading.Event()
        monkeypatch.setattr(Round, "wait", lose)
        return find_out

    return install


def test_a_mean_that_is_lost_and_replayed_counts_once(swarm, lose_mean, received):
    unlucky, other = pair(swarm, local_steps=4, fragments=2)
    find_out = lose_mean(unlucky, other)
    for gradient in 1, 1, 10:
        unlucky.push(gradient)
    other.push(3)
    other.push(3)
    find_out()
    assert (received, shown(unlucky)) == (["step"], {"a": 14, "b": 12, "c": 12})
    assert agreed(unlucky) == agreed(other) == {"a": 4, "b": 0, "c": 0}


def test_it_counts_once_even_if_the_trainer_has_offered_again_before_it_finds_out(swarm, lose_mean):
    unlucky, other = pair(swarm, local_steps=4, fragments=2)
    find_out = lose_mean(unlucky, other)
    for learner in unlucky, unlucky, other, other:
        learner.push(1)
    catch_up = unlucky.optimizer._life.started[1].catch_up
    catch_up.to_head = lambda **_: delattr(catch_up, "to_head")  # once, no donor is in sight
    find_out()
    assert shown(unlucky) == shown(other) == {"a": 2, "b": 2, "c": 2}


@pytest.mark.parametrize("compression", ["topk:3%", "powersgd:1"])
def test_such_a_mean_leaves_the_error_buffer_as_any_other(swarm, lose_mean, compression):
    states = []
    for run in "lucky", "unlucky":
        learners = [Learner(averager, **STREAMING) for averager in swarm.trainers(2, run, compression=compression)]
        find_out = lose_mean(*learners) if run == "unlucky" else functools.partial(settle, *learners)
        train(learners, 2)
        find_out()
        states.append(learners[0].optimizer.state_dict()["compressor"]["keys"]["(optimizer)"]["errors"])
    assert states[0]
    assert_same(*states)


@BOTH
def test_a_newcomer_gets_a_step_that_no_training_loop_has_applied_yet(any_swarm, options):
    veteran = alone(any_swarm, **options)
    train([veteran], 4 if "kind" in options else 2)
    arrive(veteran)
    newcomer = alone(any_swarm, mlp(seed=1), **options)
    newcomer.optimizer.sync()
    assert (veteran.optimizer.swarm_step, newcomer.optimizer.swarm_step) == (1, 2)
    settle(veteran)
    assert_agreed(veteran, newcomer)


@BOTH
def test_trainers_that_start_apart_take_as_many_steps_as_each_other(swarm, options):
    learners = [Learner(averager, mlp(seed), **options) for seed, averager in enumerate(swarm.trainers(2))]
    train(learners, 4)
    settle(*learners)
    assert learners[0].optimizer.swarm_step == (2 if "kind" in options else 4)
    assert_agreed(*learners)


def test_a_checkpoint_holds_the_work_in_flight_as_if_it_had_not_left(swarm):
    early, _ = pair(swarm, local_steps=4, fragments=2)
    for gradient in 1, 2, 4:
        early.push(gradient)
    resumed = adder(swarm.trainer("resumed", min_trainers=1), local_steps=4, fragments=2)
    resumed.optimizer.load_state_dict(through_a_file(early))
    resumed.push(8)
    assert (agreed(resumed), resumed.optimizer.samples_seen) == ({"a": 15, "b": 0, "c": 0}, 4 * BATCH)
    early.optimizer.load_state_dict(through_a_file(resumed))
    assert shown(early) == shown(resumed)


def test_so_does_one_of_gradients(swarm):
    options = {"target_batch_size": 3 * BATCH}
    early = Learner(swarm.trainer(timeout=0.5), Dial(), plain_sgd, overlap=True, **options)
    for gradient in 1, 2, 3, 6:
        early.push(gradient)
    resumed = alone(swarm, Dial(), plain_sgd, run="resumed", **options)
    resumed.optimizer.load_state_dict(through_a_file(early))
    resumed.push(8)
    assert resumed.model.value.item() == pytest.approx(-4)


@BOTH
def test_closing_finishes_the_step_in_flight_and_saves_it(swarm, options, tmp_path):
    averagers = swarm.trainers(2)
    learners = [Learner(a, checkpoint_dir=tmp_path / str(index), **options) for index, a in enumerate(averagers)]
    train(learners, 2)
    together(*(averager.close for averager in averagers))
    assert_agreed(*learners)
    resumed = alone(swarm, mlp(seed=1), checkpoint_dir=tmp_path / "0", **options)
    assert resumed.optimizer.swarm_step == (1 if "kind" in options else 2)
    assert_same(resumed.model.state_dict(), learners[0].model.state_dict())


def test_closing_gives_up_on_a_step_that_nobody_joins(swarm, monkeypatch):
    monkeypatch.setattr("averager_client._optim.flight._LOOK_EVERY_SECONDS", 0.01)
    lonely = adder(swarm.trainer(patience=0.1), local_steps=1, overlap=True)
    lonely.push(1)
    lonely.averager.close()
    assert (lonely.optimizer.swarm_step, shown(lonely)["a"]) == (0, 1)
    wait_until(lambda: "averager-round" not in {thread.name for thread in threading.enumerate()})


def test_a_trainer_whose_loop_ends_a_step_later_can_still_sync_and_average(swarm, monkeypatch):
    monkeypatch.setattr("averager_client._optim.flight._LOOK_EVERY_SECONDS", 0.01)
    fast, slow = (adder(averager, local_steps=2, overlap=True) for averager in swarm.trainers(2, patience=0.1))
    for learner in fast, fast, slow, slow:
        learner.push(1)
    arrive(slow)
    for learner in slow, fast, fast:
        learner.push(1)
    settle(fast, slow)
    average_together([fast.averager, slow.averager], [torch.ones(1), torch.ones(1)], key="loss")
    assert (fast.optimizer.swarm_step, agreed(fast)) == (1, agreed(slow))
    slow.averager.close()
    arrive(fast)
    settle(fast)
    assert shown(fast)["a"] == 4


def test_closing_saves_no_weights_that_the_script_has_put_in_place_of_the_runs(swarm, tmp_path, caplog):
    learner = alone(swarm, overlap=True, checkpoint_dir=tmp_path)
    train([learner], 4)
    learner.model.load_state_dict(mlp(seed=1).state_dict())
    learner.averager.close()
    assert "the script has replaced or cast the weights" in caplog.text
    assert_same(learner.model.state_dict(), mlp(seed=1).state_dict())


def test_a_pause_does_not_overtake_the_step_before_it(any_swarm, monkeypatch):
    pausing, other = (alone(any_swarm, overlap=True) for _ in range(2))
    settle(pausing, other)
    other.step(batch(0))
    wait_until_offered(other.averager)
    has_paused, begin = threading.Event(), Round.begin
    monkeypatch.setattr(Round, "begin", lambda *given: has_paused.wait() and begin(*given))
    pausing.step(batch(1))
    with pausing.averager.paused():
        trainers = pausing.averager.status()["runs"]["default"]["trainers"]
        has_paused.set()
        assert not any(trainer["paused"] for trainer in trainers)
        other.step(batch(2))
        assert pausing.name in other.optimizer.last_result.trainers
        settle(other)
        assert other.optimizer.last_result.trainers == (other.name,)


def test_a_dropped_batch_leaves_the_statistics_that_are_in_flight(swarm):
    learner, other = (Learner(averager, normed(), **STREAMING) for averager in swarm.trainers(2))
    train([learner], 2)
    learner.step(batch(2) * torch.nan)
    train([other], 2)
    settle(learner, other)
    assert_same(dict(learner.model.named_buffers()), dict(other.model.named_buffers()))


def test_an_edit_of_a_bf16_model_outlasts_shared_weights_and_a_step(swarm):
    learner = alone(swarm, mlp().bfloat16(), **STREAMING)
    train([learner], 2)
    learner.model[0].weight.data.zero_()
    with learner.optimizer.shared_weights():
        assert learner.model[0].weight.any()
    assert not learner.model[0].weight.any()
    learner.model[0].weight.data.fill_(1)
    settle(learner)
    torch.testing.assert_close(learner.model[0].weight, torch.ones_like(learner.model[0].weight))


def test_weights_that_are_not_finite_are_dropped_and_the_run_goes_on(swarm, caplog):
    spoilt, other = pair(swarm, local_steps=1)
    spoilt.optimizer.sync()
    spoilt.model["b"].data.fill_(torch.nan)
    spoilt.push(1)
    other.push(3)
    settle(spoilt, other)
    assert "work since the last step is dropped" in caplog.text
    assert shown(spoilt) == shown(other) == {"a": 3, "b": 3, "c": 3}


@pytest.mark.parametrize("kind", [DiLoCo, SwarmOptimizer])
def test_inside_shared_weights_a_script_may_save_and_sync_but_not_step(swarm, kind):
    options = {"local_steps": 5} if kind is DiLoCo else {"target_batch_size": 5 * BATCH}
    learner = alone(swarm, normed(), kind=kind, **options)
    train([learner], 5)
    as_agreed = copy.deepcopy(learner.model.state_dict())
    train([learner], 2, first=5)
    own, saved = copy.deepcopy(learner.model.state_dict()), learner.optimizer.state_dict()
    with torch.inference_mode(), learner.optimizer.shared_weights(), learner.optimizer.shared_weights():
        assert_same(learner.optimizer.state_dict(), saved)
        learner.optimizer.sync()
        assert_same(learner.model.state_dict(), as_agreed)
        learner.model(batch(9))
        with pytest.raises(ConfigError, match="Call step\\(\\) after the block"):
            learner.optimizer.step()
    assert_same(learner.model.state_dict(), own)
    train([learner], 3, first=7)
    assert learner.optimizer.swarm_step == 2


def test_status_shows_who_waits(swarm, monkeypatch):
    """The clock moves only as the test says, so the shares are exact."""
    clock = [1000.0]
    for module in "context", "waits":
        monkeypatch.setattr(f"averager_client._rounds.{module}.time", SimpleNamespace(monotonic=lambda: clock[0]))
    blocking, overlapping = (Learner(a, overlap=o) for a, o in zip(swarm.trainers(2), (False, True), strict=True))
    train([blocking, overlapping], 1)
    settle(overlapping)
    clock[0] += 1
    call = start(blocking.step, batch(1))
    wait_until_offered(blocking.averager)
    clock[0] += 3
    overlapping.step(batch(1))
    call.result()

    def shares():
        return [trainer["waiting_share"] for trainer in blocking.averager.status()["runs"]["default"]["trainers"]]

    wait_until(lambda: shares() == [0.75, 0.0], "status shows the shares")
