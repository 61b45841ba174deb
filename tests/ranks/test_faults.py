"""Whatever goes wrong on one rank has the same outcome on all, and nobody hangs."""

import contextlib
import functools
import math
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from averager_client import Averager, ConfigError, DiLoCo, PeerError, RoundTimeout, RunEnded, SwarmOptimizer
from averager_client._ranks import ranks
from tests.client.optim.learners import BATCH, Learner, adamw, alone, loss_of, sgd, train
from tests.client.optim.odd_optimizers import ScheduleFree
from tests.ranks.job import Job, results
from tests.ranks.machines import WRAPPINGS, Machine, evaluate, step, uneven
from tests.ranks.test_training import KINDS, assert_matches, each_kind, each_wrapping, step_with
from tests.support import wait_until, wait_until_offered


def assert_all_raise(outcomes, kind, message):
    for outcome in outcomes():
        with pytest.raises(kind, match=message):
            results([outcome])


def shorten_timeout(here, seconds):
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), here.group)


@each_wrapping
def test_a_wait_for_the_swarm_outlasts_the_groups_timeout(swarm, machine, wrapping):
    two = machine(wrapping, trainer={"min_trainers": 2, "timeout": 4})
    two.call(shorten_timeout, 3)

    assert_all_raise(two.begin(step, two.batches(0)), RoundTimeout, "No round within 4 s")

    two.call(shorten_timeout, 60)
    plain = Learner(swarm.trainer(join=two.ask("averager.address")[0]), uneven(), adamw)
    plain.optimizer.sync()
    step_with(two, 1, plain=plain)
    assert_matches(two, plain, atol=0)


@each_kind
@pytest.mark.parametrize(("wrapping", "synchronised"), [("ddp", True), ("ddp", False), ("fsdp", True)])
def test_a_batch_with_nan_on_one_rank_is_dropped_on_all(swarm, machine, wrapping, synchronised, kind):
    reference, two = alone(swarm, uneven(), adamw, **KINDS[kind]), machine(wrapping, **KINDS[kind])
    for index in range(4):
        batches = two.batches(index)
        batches[1][0, 0] = math.nan if index == 1 else 0
        two.call(step, batches, synchronised=synchronised)
        reference.step(torch.cat(batches))
    assert_matches(two, reference)
    assert two.ask("optimizer.samples_seen") == [6 * BATCH] * 2


def poison_last_shard(here, batches):
    loss_of(here.model, batches[here.group.rank()]).backward()
    if here.group.rank():
        here.bare[0].weight.grad.to_local()[0, 0] = math.inf
    here.optimizer.step()


@each_kind
def test_so_it_is_if_only_one_ranks_shard_shows_it(machine, kind):
    two = machine("fsdp", **KINDS[kind])
    two.call(poison_last_shard, two.batches(0))
    torch.testing.assert_close(two.weights(), uneven().state_dict(), rtol=0, atol=0)
    assert two.ask("warnings")[0][0] == "A batch is dropped: the gradient of '0.weight' holds inf."


class Unpicklable(Exception):
    def __init__(self, *_):
        super().__init__(lambda: None)


def fail_in_closure(here, error):
    def closure():
        if here.group.rank():
            raise error()

    here.optimizer.step(closure)


@each_wrapping
def test_an_error_on_one_rank_is_raised_on_all_and_they_can_go_on(swarm, machine, wrapping):
    reference, two = alone(swarm, uneven(), adamw), machine(wrapping)
    errors = {
        "optimizer.step(batch_size=-group.rank())": "batch_size must be a whole number",
        "optimizer.step() if group.rank() else optimizer.sync()": r"Rank 0 is in sync\(\), and rank 1 in step\(\)",
        "optimizer.load_state_dict({})": "Expected what SwarmOptimizer.state_dict",
        "averager.average([torch.ones(1)], weight=-group.rank())": "weight must be a number",
        "averager.average_async([torch.ones(1)])": "does not work with a process_group",
    }
    for expression, message in errors.items():
        assert_all_raise(two.begin(evaluate, expression), ConfigError, message)
    assert_all_raise(two.begin(fail_in_closure, KeyError), KeyError, None)
    assert_all_raise(two.begin(fail_in_closure, Unpicklable), Exception, "Unpicklable|lambda")
    step_with(two, 0, reference=reference)
    assert_matches(two, reference)


def shorten_patience(here, seconds):
    ranks._PATIENCE = timedelta(seconds=seconds)


@pytest.fixture
def impatient(job):
    results(job.begin(shorten_patience, 0.2)())
    yield
    results(job.begin(shorten_patience, ranks._PATIENCE.total_seconds())())


def test_a_rank_that_fails_does_not_wait_for_one_that_may_be_stuck(job, machine, impatient):
    two = machine("ddp")
    assert_all_raise(job.begin(evaluate, "optimizer.step(batch_size=-1)", on=[2]), ConfigError, "batch_size")
    assert_all_raise(two.begin(evaluate, "optimizer.sync()"), PeerError, "ranks has failed or left")


def test_a_rank_that_closes_alone_saves_what_it_has_and_says_so(swarm, job, machine, impatient, tmp_path):
    two = machine("fsdp", checkpoint_dir=tmp_path, **KINDS["diloco"])
    for index in range(4):
        step_with(two, index)

    [(_, [warning])] = results(job.begin(evaluate, "averager.close(), warnings", on=[1])())

    assert "lacks the inner optimizer's shards" in warning
    assert_matches(two, alone(swarm, uneven(seed=1), adamw, checkpoint_dir=tmp_path, **KINDS["diloco"]), atol=0)


def step_until_interrupted(here, batches):
    with pytest.raises(KeyboardInterrupt):
        step(here, batches)
    return here.optimizer.state_dict().get("own", {}).get("samples")


@each_wrapping
def test_ctrl_c_ends_a_wait_for_the_swarm_on_all_ranks_and_they_can_save(swarm, job, machine, wrapping):
    watcher = swarm.trainer("another")
    two = machine(wrapping, trainer={"join": watcher.address, "min_trainers": 2})
    outcomes = two.begin(step_until_interrupted, two.batches(0))
    wait_until_offered(watcher)

    for rank in reversed(two.ranks):
        os.kill(job.pids[rank], signal.SIGINT)

    assert results(outcomes()) == [2 * BATCH, None]


def test_the_end_of_the_run_reaches_all(swarm, machine):
    plain = Learner(swarm.trainer(patience=0.05), uneven(), adamw)
    two = machine("ddp", trainer={"join": plain.averager.address, "min_trainers": 2, "patience": 0.05})
    step_with(two, 0, plain=plain)
    plain.averager.close()
    assert_all_raise(two.begin(step, two.batches(1)), RunEnded, "has ended")


def trainers_seen_by(learner):
    return {trainer["name"] for trainer in learner.averager.status()["runs"]["default"]["trainers"]}


@pytest.mark.parametrize(("dying", "torchrun"), [(1, True), (1, False), (0, False)])
def test_when_a_rank_dies_the_trainer_leaves_and_no_rank_hangs(swarm, dying, torchrun):
    with contextlib.closing(Job(3, torchrun=torchrun)) as job:
        plain = alone(swarm, uneven(), adamw)
        three = Machine(job, [0, 1, 2], "ddp", trainer={"join": plain.averager.address, "min_trainers": 2})
        wait_until(lambda: "machine" in trainers_seen_by(plain))
        step_with(three, 0, plain=plain)
        job.begin(step, three.batches(1), on=[dying])
        survivors = job.begin(step, three.batches(1), on={0, 1, 2} - {dying})
        wait_until_offered(plain.averager)

        job.kill(dying)

        if torchrun:
            assert job.processes[0].wait(60) == 1
        else:
            assert_all_raise(survivors, PeerError, "One of this trainer's ranks has failed or left")
        wait_until(lambda: trainers_seen_by(plain) == {"trainer0"}, "the machine has left")
        train([plain], 1, first=1)
        assert plain.optimizer.last_result.trainers == ("trainer0",)


def wrap_without_group(here, wrapping):
    model = WRAPPINGS[wrapping](uneven(), here.group)
    with Averager() as averager:
        SwarmOptimizer(model, sgd(model.parameters()), averager, batch_size=BATCH)
    return here.warnings


def test_ddp_without_a_process_group_gets_a_warning_and_fsdp_an_error(machine):
    two = machine("none")
    for [warning] in two.call(wrap_without_group, "ddp"):
        assert "process_group=" in warning
    assert_all_raise(two.begin(wrap_without_group, "fsdp"), ConfigError, "process_group=")


def with_hook(parameters):
    (inner := sgd(parameters)).register_step_post_hook(lambda *_: None)
    return inner


def with_own_list(parameters):
    inner = sgd(parameters := list(parameters))
    inner.sizes = {parameter: parameter.numel() for parameter in parameters}
    return inner


@pytest.mark.parametrize(
    ("wrapping", "options", "message"),
    [
        ("ddp", {"inner": with_hook, "dtype": torch.bfloat16}, "A step hook of SGD may use the model's parameters"),
        ("fsdp", {"inner": with_own_list}, "SGD refers to its parameters outside param_groups and state"),
        ("fsdp", {"inner": ScheduleFree, "kind": DiLoCo}, "needs an inner optimizer from torch.optim"),
    ],
    ids=["hook", "references", "not torch's"],
)
def test_an_optimizer_that_could_miss_the_master_weights_is_refused_before_the_run_has_a_step(
    machine, wrapping, options, message
):
    two = machine(wrapping, **options)
    assert_all_raise(two.begin(evaluate, "optimizer.sync()"), ConfigError, message)


def by_rank():
    return nn.Linear(2, 1 + dist.get_rank())


@pytest.mark.parametrize(
    ("model", "message"), [(by_rank, "different models"), (functools.partial(nn.LazyLinear, 2), "is lazy")]
)
def test_ranks_whose_tensors_might_not_match_are_refused(machine, model, message):
    with pytest.raises(ConfigError, match=message):
        machine("none", model=model)


def with_frozen_layer(seed=0):
    (model := uneven(seed))[0].requires_grad_(False)
    return model


def test_a_frozen_shard_may_stay_but_not_change(swarm, machine):
    reference, two = alone(swarm, with_frozen_layer(), adamw), machine("fsdp", model=with_frozen_layer)
    step_with(two, 0, reference=reference)
    assert_matches(two, reference)
    two.ask("bare[0].weight.mul_(2) is None")
    assert_all_raise(two.begin(step, two.batches(1)), ConfigError, "A frozen parameter that is sharded has changed")


def test_frozen_shards_of_another_base_model_get_a_warning(swarm, machine):
    (plain := alone(swarm, with_frozen_layer(), adamw)).optimizer.sync()
    two = machine(
        "fsdp",
        model=functools.partial(with_frozen_layer, 1),
        trainer={"join": plain.averager.address, "min_trainers": 2},
    )
    two.ask("optimizer.sync()")
    step_with(two, 0, plain=plain)
    assert any("frozen weights differ" in warning for warning in two.ask("warnings")[0])


def shard_over_all(here):
    here.model = WRAPPINGS["fsdp"](uneven(), dist.group.WORLD)


def test_shards_outside_the_group_are_refused(job, machine):
    two = machine("none")
    results(job.begin(shard_over_all)())
    wrap = "type(optimizer)(model, torch.optim.SGD(model.parameters()), averager, batch_size=1)"
    assert_all_raise(two.begin(evaluate, wrap), ConfigError, "has shards on ranks that are not in the process_group")


def test_fsdp_must_have_synchronised_its_gradients(machine):
    two = machine("fsdp")
    two.ask("model.set_requires_gradient_sync(False)")
    assert_all_raise(two.begin(step, two.batches(0)), ConfigError, "only after a synchronised backward pass")


def test_a_process_group_must_be_one():
    with pytest.raises(ConfigError, match=r"process_group must be a torch\.distributed group .* found 2"):
        Averager(process_group=2)
