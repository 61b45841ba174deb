"""Parameters and buffers of every kind."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from averager_client import ConfigError, DiLoCo, SwarmOptimizer
from tests import hardware
from tests.client.optim.learners import (
    BATCH,
    WIDTH,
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
    seeded,
    sgd,
    step_together,
    train,
)
from tests.support import noise, together

# With these outer settings an outer step changes nothing, so a lone trainer follows one machine.
transparent_diloco = functools.partial(DiLoCo, local_steps=2, outer_lr=1.0, outer_momentum=0.0)
needs_sparse_tensors = pytest.mark.devices("cpu", "cuda")


class Adapted(nn.Module):
    """A frozen int8 backbone under a float32 adapter."""

    def __init__(self):
        super().__init__()
        self.adapter = nn.Linear(WIDTH, 4)
        self.base = nn.Module()
        self.base.codes = nn.Parameter(torch.randint(-127, 128, (WIDTH, 4096), dtype=torch.int8), requires_grad=False)
        self.base.register_buffer("scales", torch.rand(4096) / 1000)

    def forward(self, inputs):
        return (inputs @ (self.base.codes * self.base.scales))[:, :4] + self.adapter(inputs)


class Experts(nn.Module):
    """A batch of n samples goes to expert n."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, 4) for _ in range(3))

    def forward(self, inputs):
        return self.experts[len(inputs)](inputs)


class Lookup(nn.Module):
    def __init__(self, sparse=True):
        super().__init__()
        self.table = nn.Embedding(WIDTH, 4, sparse=sparse)

    def forward(self, inputs):
        return self.table(inputs.argmax(dim=1))


def tied():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4))
    model[2].weight = model[0].weight
    return model


def frozen_base(seed=0):
    model = mlp()
    model[0] = mlp(seed)[0].requires_grad_(False)
    return model


def test_a_quantized_backbone_never_travels_and_trains_its_adapter_under_a_scaler(swarm):
    veteran = alone(swarm, seeded(Adapted), adamw)
    scaler = torch.amp.GradScaler(hardware.device)
    scaler.scale(veteran.loss(veteran.model, batch(0))).backward()
    scaler.step(veteran.optimizer)
    newcomer = alone(swarm, seeded(Adapted, seed=1), adamw)
    newcomer.optimizer.sync()
    train([veteran, newcomer], 1)

    assert newcomer.optimizer.swarm_step == 2
    assert_same(newcomer.model.adapter.state_dict(), veteran.model.adapter.state_dict())
    assert_same(newcomer.model.base.state_dict(), seeded(Adapted, seed=1).base.state_dict())
    assert (list(newcomer.shared["weights"]), newcomer.shared["buffers"]) == (["adapter.bias", "adapter.weight"], {})
    assert all(own.optimizer.last_result.bytes_sent <= 4096 for own in (veteran, newcomer))


@pytest.mark.parametrize(("seed", "warnings"), [(0, 0), (1, 1)], ids=["rounded", "different"])
def test_frozen_weights_that_differ_by_more_than_rounding_are_reported(swarm, caplog, seed, warnings):
    senior, junior = swarm.trainers(2)
    train([Learner(senior, frozen_base()), Learner(junior, frozen_base(seed).bfloat16())], 2)
    assert caplog.text.count("frozen weights differ from the run's") == warnings


def test_a_parameter_that_thaws_is_refused_until_a_new_optimizer_takes_over(swarm):
    learner = alone(swarm, frozen_base())
    learner.step(batch(0))
    learner.model.requires_grad_(True)
    with pytest.raises(ConfigError, match=r"'0\.bias' was frozen when training began"):
        learner.step(batch(1))

    Learner(learner.averager, learner.model).step(batch(1))
    assert not learner.model[0].weight.equal(mlp()[0].weight)


def test_tied_weights_travel_once_and_stay_tied(swarm):
    learners, reference = [Learner(averager, seeded(tied)) for averager in swarm.trainers(2)], Loop(seeded(tied))
    train(learners, 3, reference=reference)

    assert_follows(reference, *learners)
    assert learners[0].model[2].weight is learners[0].model[0].weight
    assert "2.weight" not in learners[0].shared["weights"]


def test_a_parameter_that_nobody_used_does_not_move(swarm):
    learners = [Learner(averager, seeded(Experts), adamw) for averager in swarm.trainers(2)]
    reference = Loop(seeded(Experts), adamw)
    for step, sizes in enumerate([(1, 2), (1, 1), (2, 1)]):
        batches = [batch(step, index, size) for index, size in enumerate(sizes)]
        step_together(learners, batches)
        reference.optimizer.zero_grad()
        sum(reference.loss(reference.model, inputs) * len(inputs) / sum(sizes) for inputs in batches).backward()
        reference.optimizer.step()

    assert_follows(reference, *learners)
    assert_same(learners[0].model.experts[0].state_dict(), seeded(Experts).experts[0].state_dict())
    assert learners[0].model.experts[0].weight.grad is None


def test_a_parameter_that_only_some_batches_used_is_weighted_by_all_samples(swarm):
    learner, reference = alone(swarm, seeded(Experts), target_batch_size=4), Loop(seeded(Experts))
    for step, size in enumerate([1, 2, 1]):
        learner.step(batch(step, size=size))
        (reference.loss(reference.model, batch(step, size=size)) * size / 4).backward()
    reference.optimizer.step()
    assert_follows(reference, learner)


@needs_sparse_tensors
@pytest.mark.parametrize("inner", [sgd, torch.optim.SparseAdam], ids=["SGD", "SparseAdam"])
def test_sparse_gradients_match_one_machine(swarm, inner):
    learners = [Learner(averager, seeded(Lookup), inner) for averager in swarm.trainers(2)]
    reference = Loop(seeded(Lookup), inner)
    train(learners, 3, reference=reference)
    assert_follows(reference, *learners)


@needs_sparse_tensors
def test_diloco_can_save_momentum_that_sparse_gradients_made(swarm):
    learner = alone(swarm, seeded(Lookup), kind=transparent_diloco)
    reference = Loop(seeded(functools.partial(Lookup, sparse=False)))
    train([learner], 2, reference=reference)
    assert_follows(reference, learner)
    assert learner.optimizer.state_dict()["shared"]["inner"]["state"]["table.weight"]["momentum_buffer"].any()


def test_a_fused_optimizer_follows_channels_last_weights_also_after_catching_up(swarm):
    def convolution():
        model = nn.Sequential(nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 4, 4), nn.Flatten())
        return model.to(memory_format=torch.channels_last)

    fused = functools.partial(adamw, fused=True)
    veteran, reference = alone(swarm, seeded(convolution), fused), Loop(seeded(convolution), adamw)
    train([veteran], 2, reference=reference)
    newcomer = alone(swarm, seeded(convolution, seed=1), fused)
    newcomer.optimizer.sync()
    train([veteran, newcomer], 2, reference=reference)
    assert_follows(reference, veteran, newcomer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_optimizer_that_assigns_to_data_trains(swarm, dtype):
    class Assigning(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data = parameter.data - parameter.grad

    learner = alone(swarm, Dial(dtype=dtype), Assigning)
    learner.push(1.0)
    learner.push(2.0)
    assert learner.model.value.item() == -3.0


def test_a_wrapped_model_trains_with_a_bare_one(swarm):
    wrapper = nn.Module()
    wrapper.module = mlp()
    wrapper.forward = wrapper.module.forward
    bare, wrapped = (Learner(a, model) for a, model in zip(swarm.trainers(2), (mlp(), wrapper), strict=True))
    train([bare, wrapped], 1)
    assert_same(bare.shared, wrapped.shared)


def with_checkpointed_block():
    model = normed()
    return nn.Sequential(model[0], checkpoint_wrapper(model[1]))


def test_a_block_that_only_one_trainer_checkpoints_is_the_same_block(swarm):
    learners = [Learner(a, m) for a, m in zip(swarm.trainers(2), (normed(), with_checkpointed_block()), strict=True)]
    train(learners, 2)
    assert_identical(*learners)


@pytest.mark.parametrize("compression", ["int8", "powersgd:2"])
@pytest.mark.parametrize("kind", [SwarmOptimizer, functools.partial(DiLoCo, local_steps=1)], ids=["swarm", "diloco"])
def test_statistics_are_averaged_past_codec_and_momentum(swarm, received, kind, compression):
    learners = [Learner(averager, normed(), kind=kind) for averager in swarm.trainers(2, compression=compression)]
    variance = torch.ones(WIDTH, device=hardware.device)
    for step in range(4):
        small, large = batch(step, size=4) / 100, batch(step, 1, size=12) / 10
        step_together(learners, [small, large])
        variance = 0.9 * variance + 0.1 * (small.var(dim=0) / 4 + large.var(dim=0) * 3 / 4)

    assert_identical(*learners)
    torch.testing.assert_close(learners[0].model[0].running_var, variance)
    assert learners[0].model[0].num_batches_tracked == 4
    assert received == []  # the first forward passes have not made the starts unequal


def test_counters_follow_the_longest_standing_trainer(swarm):
    learners = [Learner(averager, normed()) for averager in swarm.trainers(2)]
    for _ in range(3):
        learners[1].model(batch(0))
    train(learners, 1)
    assert [own.model[0].num_batches_tracked.item() for own in learners] == [1, 1]


def test_constant_buffers_are_not_rounded_by_a_narrower_trainer(swarm):
    def with_constants():
        model = mlp()
        model.register_buffer("frequencies", noise(5))
        model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        model.register_buffer("table", noise(1, 5).expand(3, 5))
        return model

    senior, junior = swarm.trainers(2)
    narrow, wide = Learner(senior, with_constants().bfloat16()), Learner(junior, with_constants())
    narrow.optimizer.sync()
    train([narrow, wide], 2)
    assert_same(dict(wide.model.named_buffers()), dict(with_constants().named_buffers()))


@pytest.mark.parametrize("good_steps", [0, 1])
def test_a_dropped_batch_does_not_poison_the_statistics(swarm, good_steps):
    learner, reference = alone(swarm, normed()), Loop(normed())
    train([learner], good_steps, reference=reference)
    learner.step(batch(0) * torch.nan)
    train([learner], 1, reference=reference)
    assert_follows(reference, learner)


def test_statistics_that_a_skipped_batch_poisoned_count_as_unchanged(swarm):
    learners = [Learner(averager, normed()) for averager in swarm.trainers(2)]
    together(*(own.optimizer.sync for own in learners))
    learners[0].model(batch(0) * torch.inf)  # as when a scaler skips the step
    train(learners, 1)

    assert_identical(*learners)
    expected = (1.0 + 0.9 + 0.1 * batch(0, 1, BATCH).var(dim=0)) / 2
    torch.testing.assert_close(learners[0].model[0].running_var, expected)


def test_statistics_that_are_loaded_after_the_optimizer_is_made_are_the_start(swarm):
    learner, pretrained = alone(swarm, normed()), Loop(normed(seed=1))
    train([pretrained], 2)
    learner.model.load_state_dict(pretrained.model.state_dict())
    learner.optimizer.sync()
    learner.step(batch(0) * torch.nan)
    assert_follows(pretrained, learner)


def test_a_lazy_model_takes_its_shape_after_the_optimizer_is_made(swarm):
    learner = alone(swarm, nn.Sequential(nn.Linear(WIDTH, 8), nn.LazyBatchNorm1d(), nn.LazyLinear(4)))
    train([learner], 2)
    assert learner.shared["buffers"]["1.num_batches_tracked"] == 2
