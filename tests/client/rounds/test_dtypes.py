"""Every source dtype with every codec, and the precision faults that other systems have had."""

import pytest
import torch

from tests import hardware
from tests.support import average_together, filled, noise

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
# The relative error that a round may add, which encodes twice: on the way in, and on the way back.
CODEC_ERRORS = {
    "fp32": 2e-7,
    "fp16": 2**-10,
    "bf16": 2**-7,
    "int8": 0.02,
    "powersgd:2": 1e-5,
    "powersgd:2+fp16": 2**-9,
    "powersgd:2+bf16": 2**-6,
}


def layers():
    """Matrices of rank 1, which PowerSGD can carry whole, in small integers, which every dtype holds exactly."""
    left, right = noise(64, 1, seed=1).mul(2).round(), noise(1, 72, seed=2).mul(2).round()
    return [left * right, (left * right).view(64, 8, 3, 3).neg(), left.flatten(), torch.tensor(3.0)]


def relative_error(found, expected):
    return ((found.cpu().double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.mark.parametrize("codec", CODEC_ERRORS)
def test_every_dtype_works_with_every_codec_mixed_in_a_model_and_across_trainers(any_swarm, codec):
    dtypes = [DTYPES[shift:] + DTYPES[:shift] for shift in range(4)]
    models = [
        [(scale * layer).to(where, dtype) for layer, dtype in zip(layers(), own, strict=True)]
        for scale, own, where in zip([1, 2, 4, 8], dtypes, [*[hardware.device] * 3, "cpu"], strict=True)
    ]

    average_together(any_swarm.trainers(4, compression=codec), models)

    for model, own in zip(models, dtypes, strict=True):
        assert [tensor.dtype for tensor in model] == own
        for tensor, layer in zip(model, layers(), strict=True):
            assert relative_error(tensor, 3.75 * layer) < CODEC_ERRORS[codec] + torch.finfo(tensor.dtype).eps / 2


def test_trainers_with_different_codecs_receive_the_same_values(any_swarm):
    trainers = [any_swarm.trainer(compression=codec, min_trainers=4) for codec in ("fp32", "fp16", "bf16", "int8")]
    tensors = [noise(200_000, seed=seed).to(hardware.device) for seed in range(4)]
    exact = torch.stack(tensors).mean(dim=0).cpu()

    average_together(trainers, tensors)

    assert all(torch.equal(tensor, tensors[0]) for tensor in tensors)
    assert relative_error(tensors[0], exact) < CODEC_ERRORS["int8"]


@pytest.mark.parametrize(
    ("codecs", "travels_as_bf16"),
    [(["bf16", "bf16", "fp32"], True), (["bf16", "fp32"], False)],
    ids=["majority", "tie"],
)
def test_the_mean_travels_in_the_codec_that_most_chose_or_the_more_precise(any_swarm, codecs, travels_as_bf16):
    trainers = [any_swarm.trainer(compression=codec, min_trainers=len(codecs)) for codec in codecs]
    tensors = [noise(100, seed=seed) for seed in range(len(codecs))]

    average_together(trainers, tensors)

    assert torch.equal(tensors[0], tensors[0].bfloat16().float()) == travels_as_bf16


def test_fp16_neither_overflows_nor_flushes_to_zero(any_swarm):
    def model():
        return [*filled(40_000, dtype=torch.float16), *filled(2.0**100, 2.0**-100)]

    models = [model(), model()]
    average_together(any_swarm.trainers(2, compression="fp16"), models)
    torch.testing.assert_close(models, [model(), model()], rtol=0, atol=0)


def test_sums_are_float32_whatever_travels(any_swarm):
    tensors = filled(1024, 1, -1024, 1, dtype=torch.bfloat16)  # a bf16 sum loses a 1 beside 1024
    average_together(any_swarm.trainers(4, compression="bf16"), tensors)
    assert [tensor.tolist() for tensor in tensors] == [[0.5] * 3] * 4


def test_a_bf16_model_trains_under_powersgd(any_swarm):
    trainers = any_swarm.trainers(2, compression="powersgd:4")
    for _ in range(3):
        gradients = filled(1, 3, shape=(64, 64), dtype=torch.bfloat16)
        average_together(trainers, gradients)
        assert [gradient.unique().tolist() for gradient in gradients] == [[2], [2]]


@pytest.mark.parametrize("codec", CODEC_ERRORS)
def test_tiny_and_huge_gradients_keep_their_precision_side_by_side(swarm, codec):
    def model():
        return [scale * layer for scale in (1e-8, 1e30, 1e-30) for layer in layers()]

    swarm.trainer(compression=codec, min_trainers=1).average(tensors := model())

    assert max(map(relative_error, tensors, model())) < CODEC_ERRORS[codec]
