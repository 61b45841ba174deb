"""The ranks of a DDP or FSDP2 job train as one trainer would on all their batches."""

import functools

import pytest
import torch
from torch import nn

from averager_client import ConfigError, DiLoCo, SwarmOptimizer
from tests.client.optim.learners import BATCH, WIDTH, Learner, Loop, adamw, alone, batch, loss_of, seeded, sgd, train
from tests.client.optim.odd_optimizers import Lookahead, ScheduleFree
from tests.ranks.job import results
from tests.ranks.machines import close, step, uneven
from tests.support import noise, wait_until

decay = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)

KINDS = {"swarm": {"kind": SwarmOptimizer}, "diloco": {"kind": DiLoCo, "local_steps": 2}}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_wrapping = pytest.mark.parametrize("wrapping", ["ddp", "fsdp"])


def assert_matches(machine, other, **tolerances):
    torch.testing.assert_close(machine.weights(), other.model.state_dict(), **{"rtol": 0, "atol": 1e-5} | tolerances)


def step_with(machine, index, *, plain=None, reference=None, sizes=None, **options):
    """The reference gets the batches of all."""
    outcomes, own = machine.begin(step, batches := machine.batches(index, sizes), **options), []
    if plain:
        plain.step(*(own := [batch(index)]))
    results(outcomes())
    if reference:
        reference.step(torch.cat(batches + own))


@each_wrapping
@pytest.mark.parametrize("offload", [False, True], ids=["plain", "offloaded"])
def test_two_ranks_and_a_plain_trainer_match_one_machine(swarm, machine, wrapping, offload):
    options = {"schedule": decay, "max_grad_norm": 0.1}
    plain, reference = Learner(swarm.trainer(), uneven(), adamw, **options), Loop(uneven(), adamw, **options)
    two = machine(wrapping, trainer={"join": plain.averager.address}, offload=offload, **options)

    for index in range(5):
        step_with(two, index, plain=plain, reference=reference)

    assert_matches(two, reference)
    assert_matches(two, plain, atol=0)
    assert plain.optimizer.last_result.trainers == ("machine", "trainer0")
    shown = "optimizer.swarm_step, optimizer.samples_seen, optimizer.last_result.round, scheduler.get_last_lr()"
    assert two.ask(shown) == [(5, 15 * BATCH, plain.optimizer.last_result.round, [plain.lr])] * 2
    assert two.ask("optimizer.param_groups[0]['lr'], warnings") == [(plain.lr, [])] * 2
    assert len(plain.averager.status()["peers"]) == 2


@each_wrapping
def test_so_they_do_under_diloco(swarm, machine, wrapping):
    """With one local step of plain SGD, and an outer step that only takes the mean, it is SGD on all batches."""
    inner = functools.partial(torch.optim.SGD, lr=0.1)
    options = {"kind": DiLoCo, "local_steps": 1, "outer_lr": 1, "outer_momentum": 0}
    plain, reference = Learner(swarm.trainer(), uneven(), inner, **options), Loop(uneven(), inner)
    two = machine(wrapping, trainer={"join": plain.averager.address}, inner=inner, **options)

    for index in range(4):
        step_with(two, index, plain=plain, reference=reference)

    assert_matches(two, reference)
    assert_matches(two, plain, atol=0)


INNERS = {
    "AdamW": adamw,
    "fused": functools.partial(adamw, fused=True),
    "Adagrad": functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
    "NAdam": functools.partial(torch.optim.NAdam, eps=1e-4),
}


@each_kind
@pytest.mark.parametrize(("wrapping", "inner"), [("ddp", "AdamW"), *(("fsdp", inner) for inner in INNERS)])
def test_a_checkpoint_resumes_on_another_number_of_ranks(swarm, machine, wrapping, kind, inner):
    options = {"inner": INNERS[inner], "schedule": decay, **KINDS[kind]}
    reference, two = alone(swarm, uneven(), **options), machine(wrapping, **options)
    for index in range(3):
        step_with(two, index, reference=reference)
    saved, stub = two.ask("optimizer.state_dict()")
    two.call(close)

    three = machine(wrapping, ranks=(0, 1, 2), model=functools.partial(uneven, seed=1), **options)
    three.call(load, [saved, stub, stub])
    (one := alone(swarm, uneven(seed=2), run="another", **options)).optimizer.load_state_dict(saved)
    for index in range(3, 6):
        step_with(three, index, reference=reference)
        one.step(torch.cat(three.batches(index)))

    assert_matches(three, reference)
    assert_matches(three, one)
    with pytest.raises(ConfigError, match="saved on rank 1, and only rank 0's holds anything"):
        one.optimizer.load_state_dict(stub)


def load(here, states):
    here.optimizer.load_state_dict(states[here.group.rank()])


@each_kind
@each_wrapping
def test_a_checkpoint_dir_does_too(swarm, machine, tmp_path, wrapping, kind):
    reference = alone(swarm, uneven(), adamw, **KINDS[kind])
    for ranks, steps in ((1, 2), range(3)), ((0, 1, 2), range(3, 6)):
        several = machine(wrapping, ranks, checkpoint_dir=tmp_path, **KINDS[kind])
        for index in steps:
            step_with(several, index, reference=reference)
        assert_matches(several, reference)
        assert several.ask("warnings") == [[]] * len(ranks)
        several.call(close)


def normed(seed=0):
    """It also has a constant buffer, which depends on the seed."""
    model = seeded(lambda: nn.Sequential(nn.Linear(WIDTH, 47), nn.BatchNorm1d(47), nn.Linear(47, 4)), seed)
    model[1].register_buffer("projection", noise(3, 3, seed=seed))
    return model


def evaluate_model(here):
    """It leaves FSDP2's root module unsharded."""
    with torch.no_grad():
        loss = loss_of(here.model.eval(), batch(99))
    here.model.train()
    return loss


@each_kind
@each_wrapping
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_joins_late_and_then_donates(swarm, machine, wrapping, kind, dtype):
    def plain(seed, **where):
        averager = swarm.trainer(min_trainers=1, patience=60, compression="powersgd:2", **where)
        return Learner(averager, normed(seed).to(dtype), adamw, **KINDS[kind])

    train([veteran := plain(0)], 2)
    trainer = {"join": veteran.averager.address, "compression": "powersgd:2", "patience": 60}
    two = machine(wrapping, model=functools.partial(normed, 1), dtype=dtype, trainer=trainer, **KINDS[kind])
    two.call(evaluate_model)
    two.ask("optimizer.sync()")
    assert_matches(two, veteran, atol=0)
    assert two.call(evaluate_model) == [evaluate_model(veteran)] * 2
    for index in range(2, 6):
        step_with(two, index, plain=veteran)
    assert_matches(two, veteran, atol=0)
    veteran.averager.close()

    [address] = set(two.ask("averager.address"))
    (newcomer := plain(2, join=address)).optimizer.sync()

    assert_matches(two, newcomer, atol=0)
    for index in range(6, 8):
        step_with(two, index, plain=newcomer)
    assert_matches(two, newcomer, atol=0)


@each_kind
@pytest.mark.parametrize("offload", [False, True], ids=["plain", "offloaded"])
def test_ddp_goes_on_averaging_a_narrow_models_gradients(machine, kind, offload):
    two = machine("ddp", dtype=torch.bfloat16, offload=offload, **KINDS[kind])
    for index in range(3):
        step_with(two, index)
    first, second = two.call(backward, two.batches(3))
    assert first.equal(second)


def backward(here, batches):
    here.optimizer.zero_grad()
    loss_of(here.model, batches[here.group.rank()]).backward()
    return here.bare[0].weight.grad


@each_wrapping
def test_a_target_batch_size_counts_the_samples_of_all_ranks(machine, wrapping):
    two, reference = machine(wrapping, target_batch_size=6 * BATCH), Loop(uneven(), adamw)
    for index in range(6):
        step_with(two, index)
        assert two.ask("optimizer.swarm_step") == [(index + 1) // 3] * 2
    for first in 0, 3:
        reference.step(torch.cat([inputs for index in range(first, first + 3) for inputs in two.batches(index)]))
    assert_matches(two, reference)


@each_kind
@pytest.mark.parametrize("wrapping", ["ddp", "none"])
def test_gradients_that_are_not_synchronised_count_by_their_samples(swarm, machine, wrapping, kind):
    reference, three = (
        alone(swarm, uneven(), sgd, **KINDS[kind]),
        machine(wrapping, (0, 1, 2), inner=sgd, **KINDS[kind]),
    )
    for index, sizes in enumerate([(3, 9, 1), (5, 0, 2), (0, 4, 4), (8, 8, 8)]):
        step_with(three, index, reference=reference, sizes=sizes, synchronised=wrapping != "ddp")
    assert_matches(three, reference)
    assert three.ask("optimizer.samples_seen, warnings") == [(52, [])] * 3


def accumulate(here, early, late):
    here.optimizer.zero_grad()
    with here.model.no_sync():
        (loss_of(here.model, early[here.group.rank()]) / 2).backward()
    (loss_of(here.model, late[here.group.rank()]) / 2).backward()
    here.optimizer.step(batch_size=2 * BATCH)


def test_no_sync_accumulates_as_usual(machine):
    two, reference = machine("ddp"), Loop(uneven(), adamw)
    for index in 0, 2:
        two.call(accumulate, early := two.batches(index), late := two.batches(index + 1))
        reference.step(torch.cat(early + late))
    assert_matches(two, reference)


@each_wrapping
def test_unequal_batches_that_were_averaged_as_equals_get_one_warning(machine, wrapping):
    two = machine(wrapping)
    for index in range(2):
        step_with(two, index, sizes=(3, 5))
    [warning], none = two.ask("warnings")
    assert ("batches have [3, 5] samples" in warning, none) == (True, [])


@pytest.mark.parametrize(("wrapping", "kind"), [("ddp", "swarm"), ("ddp", "diloco"), ("fsdp", "swarm")])
@pytest.mark.parametrize("inner", [Lookahead, ScheduleFree])
def test_optimizers_that_wrap_others_or_have_modes(swarm, machine, wrapping, kind, inner):
    reference, two = alone(swarm, uneven(), inner, **KINDS[kind]), machine(wrapping, inner=inner, **KINDS[kind])
    for mode, steps in ("train", range(3)), ("eval", ()), ("train", range(3, 6)):
        getattr(reference.optimizer, mode)()
        two.ask(f"optimizer.{mode}()")
        for index in steps:
            step_with(two, index, reference=reference)
        assert_matches(two, reference)


def average(here, values, weights):
    tensors = {"loss": torch.tensor(values[here.group.rank()])}
    result = here.averager.average(tensors, weight=weights[here.group.rank()])
    return tensors["loss"].item(), result.total_weight


def test_average_takes_the_ranks_mean_by_their_weights(swarm, machine):
    plain, own = swarm.trainer(), torch.tensor(10.0)
    two = machine("none", trainer={"join": plain.address})
    outcomes = two.begin(average, [2.0, 6.0], [1, 3])
    plain.average({"loss": own}, weight=4)
    assert results(outcomes()) == [(own.item(), 8)] * 2 == [(7.5, 8)] * 2


def test_the_ranks_have_one_address_and_seeds_of_their_own_and_pause_together(swarm, machine):
    plain = swarm.trainer()
    two = machine("none", trainer={"join": plain.address})
    assert [len(set(two.ask(f"averager.{name}"))) for name in ("address", "seed")] == [1, 2]
    two.ask("(pause := averager.paused()).__enter__()")
    wait_until(lambda: any(trainer["paused"] for trainer in plain.status()["runs"]["default"]["trainers"]))
