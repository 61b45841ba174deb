"""Dtypes, master weights, autocast and loss scaling."""

import functools

import pytest
import torch
from torch import nn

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
    loss_of,
    mlp,
    plain_sgd,
    seeded,
    train,
)
from tests.support import together


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, 8, dtype=torch.bfloat16)
        self.last = nn.Linear(8, 4, dtype=torch.float64)
        self.register_buffer("frequencies", torch.rand(8))
        self.register_buffer("table", torch.rand(8, 8, dtype=torch.float16))

    def forward(self, inputs):
        return self.last((self.first(inputs).float() * self.frequencies).double() @ self.table.double())


def scaled_step(learner, scaler, gradient):
    learner.optimizer.zero_grad()
    scaler.scale(gradient * learner.model.value.sum()).backward()
    scaler.step(learner.optimizer)
    scaler.update()


@pytest.mark.parametrize("compression", ["fp32", "powersgd:2"])
def test_trainers_of_three_dtypes_follow_one_float32_trajectory(swarm, compression):
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    averagers = swarm.trainers(3, compression=compression)
    learners = [Learner(averager, mlp().to(dtype), adamw) for averager, dtype in zip(averagers, dtypes, strict=True)]
    learners[0].optimizer.sync()  # so that the run starts from the float32 weights
    train(learners, 6)

    for learner, dtype in zip(learners, dtypes, strict=True):
        assert_same(learner.shared, learners[0].shared)
        assert_same(learner.model.state_dict(), {n: w.to(dtype) for n, w in learners[0].model.state_dict().items()})
    assert learners[0].optimizer.samples_seen == 18 * BATCH  # a start that differs by rounding costs no batch


def test_a_bf16_model_trains_under_powersgd(swarm):
    averagers = swarm.trainers(2, compression="powersgd:1")
    one, other = (Learner(averager, Dial(64, 64, dtype=torch.bfloat16), plain_sgd) for averager in averagers)
    together(lambda: one.push(1.0), lambda: other.push(3.0))
    assert_same(one.model.value.data, torch.full((64, 64), -2.0, dtype=torch.bfloat16))


def test_512_bf16_batches_are_gathered_in_float32(swarm):
    learner = alone(swarm, Dial(dtype=torch.bfloat16), plain_sgd, target_batch_size=512)
    for index in range(512):
        learner.push(1.0 if index < 256 else 3.0, samples=1)
    assert learner.model.value.item() == -2.0


def test_updates_below_the_resolution_of_bf16_add_up(swarm):
    model = Dial(dtype=torch.bfloat16)
    nn.init.ones_(model.value)
    learner = alone(swarm, model, plain_sgd)
    for _ in range(8):
        learner.push(2**-11)
    assert model.value.item() == 1 - 2**-8


def test_two_fp16_gradients_of_40000_do_not_overflow(swarm):
    learners = [Learner(a, Dial(dtype=torch.float16), plain_sgd) for a in swarm.trainers(2, compression="fp16")]
    together(*(functools.partial(own.push, 40000.0) for own in learners))
    assert learners[0].model.value.item() == -40000.0


def test_an_edit_of_a_narrow_parameter_reaches_its_master(swarm):
    learner = alone(swarm, Dial(dtype=torch.bfloat16), plain_sgd)
    learner.push(-8.0)
    learner.model.value.data.clamp_(max=2.0)
    learner.push(-1.0)
    assert learner.model.value.item() == 3.0


def test_a_model_can_be_cast_after_its_optimizer_is_made(swarm):
    learner = alone(swarm, Dial(), plain_sgd)
    learner.model.bfloat16()
    learner.push(1.0)
    assert_same(learner.model.value.data, torch.tensor([-1.0], dtype=torch.bfloat16))


def test_a_model_of_mixed_dtypes_keeps_each_after_catching_up(swarm):
    veteran = alone(swarm, seeded(Mixed), adamw)
    train([veteran], 2)
    newcomer = alone(swarm, seeded(Mixed, seed=1), adamw)
    newcomer.optimizer.sync()
    train([veteran, newcomer], 2, first=3)

    assert_identical(veteran, newcomer)
    dtypes = [{name: t.dtype for name, t in model.state_dict().items()} for model in (newcomer.model, Mixed())]
    assert dtypes[0] == dtypes[1]


def test_autocast_matches_one_machine(swarm):
    def loss(model, inputs):
        with torch.autocast(hardware.device, torch.bfloat16):
            return loss_of(model, inputs)

    learner, reference = alone(swarm, loss=loss), Loop(loss=loss)
    train([learner], 3, reference=reference)
    assert_follows(reference, learner)


def test_a_step_inside_autocast_equals_one_outside(swarm):
    class Whitening(torch.optim.SGD):
        def step(self):
            weight = self.param_groups[0]["params"][0]
            weight.grad = (weight.grad @ weight.grad.T @ weight.grad).float()
            super().step()

    inner = functools.partial(Whitening, lr=1.0)
    inside, outside = (Learner(averager, inner=inner) for averager in swarm.trainers(2, compression="powersgd:2"))
    inside.backward(batch(0))
    together(torch.autocast(hardware.device, torch.bfloat16)(inside.optimizer.step), lambda: outside.step(batch(1)))
    assert_identical(inside, outside)


@pytest.mark.parametrize("fused", [False, True])
def test_trainers_with_different_loss_scales_average_true_gradients(swarm, fused):
    one, other = (Learner(a, Dial(), functools.partial(plain_sgd, fused=fused)) for a in swarm.trainers(2))
    together(
        lambda: scaled_step(one, torch.amp.GradScaler(hardware.device, init_scale=1024.0), 1.0),
        lambda: scaled_step(other, torch.amp.GradScaler(hardware.device, init_scale=65536.0), 3.0),
    )
    assert one.model.value.item() == other.model.value.item() == -2.0


def test_a_scaler_that_skips_a_step_holds_nobody_up(swarm):
    one, other = (Learner(averager, Dial(), plain_sgd) for averager in swarm.trainers(2))
    scaler = torch.amp.GradScaler(hardware.device, init_scale=1024.0)
    together(lambda: [scaled_step(one, scaler, g) for g in (float("inf"), 1.0)], lambda: other.push(3.0))
    assert scaler.get_scale() == 512.0
    assert one.model.value.item() == other.model.value.item() == -2.0
