"""Machines that round differently train one model, and do not keep reloading it."""

import functools

import pytest
import torch
from torch import nn

from averager.replica.sketch import sketch
from averager.wire.step_metadata import DRIFT, LARGEST_DRIFT
from tests import hardware
from tests.client.optim.learners import Dial, Learner, alone, assert_identical, batch, mlp, plain_sgd, train
from tests.hardware.matmuls import SplitSums, Tf32
from tests.hardware.settings import each_codec, each_kind_of_codec, each_wrapper
from tests.support import noise, together

not_on_the_second_device = pytest.mark.devices("cpu", "cuda")  # whose arithmetic is the CPU's


def train_one_in(mode, plain, other, steps):
    def run(learner, index):
        for step in range(steps):
            learner.step(batch(step, index))

    def run_in_mode():
        with mode:
            run(other, 1)

    together(lambda: run(plain, 0), run_in_mode)


def gap_between(*learners):
    one, other = (nn.utils.parameters_to_vector(learner.model.parameters()) for learner in learners)
    return ((one - other).norm() / one.norm()).item()


def global_settings():
    backends = torch.backends
    return torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32


def test_emulated_tf32_rounds_products():
    left, right = noise(8, 64), noise(64, 8, seed=1)
    with Tf32():
        rounded = [left @ right, torch.mm(left, right), torch.zeros(8, 8).addmm_(left, right)]
    assert all(1e-4 < torch.dist(product, left @ right) / product.norm() < 1e-3 for product in rounded)


@not_on_the_second_device
@each_codec
@each_wrapper(local_steps=8)
def test_tf32_on_one_trainer_causes_no_reload_and_no_divergence(swarm, received, kind, compression):
    settings = global_settings()
    learners = [Learner(averager, kind=kind) for averager in swarm.trainers(2, compression=compression)]
    train_one_in(Tf32(), *learners, steps=80)

    assert received == []
    assert_identical(*learners)
    assert global_settings() == settings


def test_a_sketch_is_the_same_under_tf32_and_autocast():
    tensors = [noise(3000, 50).to(hardware.device), noise(7).to(hardware.device)]
    with Tf32(), torch.autocast(hardware.device, torch.bfloat16):
        rounded = sketch(tensors)
    assert rounded == sketch(tensors)


@each_kind_of_codec
@each_wrapper(local_steps=1)
def test_an_fp16_model_steps_inside_bf16_autocast_as_it_does_outside(swarm, kind, compression):
    inside, outside = (Learner(a, mlp().half(), kind=kind) for a in swarm.trainers(2, compression=compression))
    inside.backward(batch(0))
    together(torch.autocast(hardware.device, torch.bfloat16)(inside.optimizer.step), lambda: outside.step(batch(1)))
    assert_identical(inside, outside)


class Whitening(torch.optim.SGD):
    """Like Shampoo, it multiplies each gradient by a matrix in float32."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            identity = torch.eye(len(weight), device=weight.device)
            weight.grad = torch.linalg.inv(identity + weight.grad @ weight.grad.T) @ weight.grad
        super().step()


def on_matrices(optimizer, **options):
    return lambda parameters: optimizer([parameter for parameter in parameters if parameter.dim() == 2], **options)


@not_on_the_second_device
@pytest.mark.parametrize(
    ("inner", "mode"),
    [(on_matrices(torch.optim.Muon, lr=0.003), SplitSums), (on_matrices(Whitening, lr=0.1), Tf32)],
    ids=["Muon in bf16", "a preconditioner under TF32"],
)
def test_an_optimizer_whose_products_round_differently_reloads_at_most_once(swarm, received, inner, mode):
    learners = [Learner(averager, inner=inner) for averager in swarm.trainers(2)]
    train_one_in(mode(), *learners, steps=70)

    assert received.count("snapshot") <= (mode is Tf32)  # Muon's rounding is expected from the start
    assert DRIFT < gap_between(*learners) < LARGEST_DRIFT


@not_on_the_second_device
def test_drift_that_grows_as_gradually_as_rounding_stays_bounded(swarm, monkeypatch):
    monkeypatch.setattr("averager.replica.updates.GradientReplica.steps_between_sketches", 1)
    learners = [Learner(averager, inner=functools.partial(plain_sgd, lr=0.0)) for averager in swarm.trainers(2)]
    train(learners, 1)
    for step in range(20):
        for parameter in learners[1].model.parameters():
            parameter.data *= 1 + LARGEST_DRIFT / 4
        train(learners, 1, first=step)
        assert gap_between(*learners) < 2 * LARGEST_DRIFT  # a sketch only estimates it


@pytest.mark.parametrize("gradient", [torch.ones, noise], ids=["equal values", "noise"])
def test_clipping_finds_the_norm_of_a_large_gradient_to_rounding(swarm, gradient):
    learner = alone(swarm, Dial(2**21 + 5), plain_sgd, max_grad_norm=1.0)
    learner.model.value.grad = 0.1 * gradient(2**21 + 5).to(hardware.device)
    learner.optimizer.step()
    assert learner.model.value.cpu().double().norm().item() == pytest.approx(1.0, rel=1e-6)
