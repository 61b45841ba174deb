"""PowerSGD's maths, with a plain weighted mean standing in for the swarm."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from averager.compression.chunks import encode
from averager.compression.compressors.base import CompressorState, Payload
from averager.compression.compressors.powersgd import PowerSgd, as_matrix, orthonormalise
from averager.wire import pb

SHAPE = (48, 64)

seeds = st.integers(0, 2**16)
ranks = st.integers(1, 4)
weights_of_three = st.lists(st.sampled_from([1.0, 0.0, 0.25, 7.0]), min_size=3, max_size=3).filter(any)
schedules = st.lists(weights_of_three, min_size=1, max_size=6)


class Run:
    """Trainers that each hold one matrix."""

    def __init__(self, trainers, rank):
        self.rank = rank
        self.states = [CompressorState({"w": SHAPE}) for _ in range(trainers)]

    def average(self, gradients, weights=None):
        weights = weights or [1.0] * len(gradients)
        entries = zip(self.states, gradients, weights, strict=True)
        compressors = [PowerSgd(Payload({"w": g}), weight, self.rank, state) for state, g, weight in entries]
        means = means_of(compressors, weights)
        for compressor in compressors:
            compressor.commit(means, unapplied=(), shrink=1.0)
        compressors[0].expand(means, Payload({"w": (mean := torch.empty(SHAPE))}))
        return mean

    def errors(self):
        """Each trainer's E, in weighted units."""
        return [state.weight * state.errors.get("w", torch.zeros(SHAPE)).double() for state in self.states]


class NaiveRun:
    """The paper's algorithm in float64."""

    def __init__(self, trainers, q):
        self.errors = [torch.zeros(SHAPE, dtype=torch.float64)] * trainers
        self.q = q.double()

    def average(self, gradients, weights):
        m = {i: w * g.double() + self.errors[i] for i, (g, w) in enumerate(zip(gradients, weights, strict=True)) if w}
        total = sum(m.values()) / sum(weights)
        u = torch.linalg.qr(total @ self.q).Q
        self.q = total.T @ u
        for i, own in m.items():
            self.errors[i] = own - u @ u.T @ own
        return u @ self.q.T


def means_of(compressors, weights):
    means = []
    for length in compressors[0].lengths():
        vectors = [compressor.vector(means).read(0, length) for compressor in compressors]
        means.append([encode(weighted_mean(vectors, weights).float(), pb.DTYPE_FLOAT32)])
    return means


def weighted_mean(tensors, weights):
    return sum(weight * tensor.double() for tensor, weight in zip(tensors, weights, strict=True)) / sum(weights)


def noise(generator, count):
    return [torch.randn(SHAPE, generator=generator) for _ in range(count)]


def low_rank(generator, rank):
    return torch.randn(SHAPE[0], rank, generator=generator) @ torch.randn(rank, SHAPE[1], generator=generator)


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@settings(max_examples=40)
@given(seeds, ranks, schedules)
def test_whatever_was_not_delivered_is_in_the_error_buffers(seed, rank, schedule):
    generator, run = torch.Generator().manual_seed(seed), Run(3, rank)
    given_in, given_out = 0, 0
    for weights in schedule:
        gradients = noise(generator, 3)
        given_in += sum(weights) * weighted_mean(gradients, weights)
        given_out += sum(weights) * run.average(gradients, weights).double()

    assert relative_error(given_out + sum(run.errors()), given_in) < 1e-6


@settings(max_examples=40)
@given(seeds, ranks, schedules)
def test_it_agrees_with_a_naive_reference(seed, rank, schedule):
    generator = torch.Generator().manual_seed(seed)
    run, naive = Run(3, rank), NaiveRun(3, q=orthonormalise(torch.zeros(SHAPE[1], rank)))

    for weights in schedule:
        gradients = noise(generator, 3)
        assert relative_error(run.average(gradients, weights), naive.average(gradients, weights)) < 1e-4
    assert relative_error(torch.stack(run.errors()), torch.stack(naive.errors)) < 1e-4


@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1, 1e30])
@pytest.mark.parametrize("true_rank", [1, 3, 4])
def test_a_gradient_within_the_rank_arrives_whole_at_any_scale(generator, true_rank, scale):
    gradient = scale * low_rank(generator, true_rank)
    assert relative_error(Run(2, rank=4).average([gradient, 3 * gradient]), 2 * gradient) < 1e-5


def test_zero_gradients_give_zero_and_do_no_lasting_harm(generator):
    run, gradient = Run(1, rank=2), low_rank(generator, 2)
    for _ in range(3):
        assert not run.average([torch.zeros(SHAPE)]).any()

    assert relative_error(run.average([gradient]), gradient) < 1e-5


def test_one_huge_gradient_drains_away(generator):
    run, gradient = Run(1, rank=4), low_rank(generator, 1)
    run.average([1e35 * noise(generator, 1)[0]])

    means = [run.average([gradient]) for _ in range(200)]

    assert all(mean.isfinite().all() for mean in means)
    assert relative_error(means[-1], gradient) < 1e-4


def test_the_warm_start_finds_the_best_approximation(generator):
    run, gradient = Run(1, rank=1), low_rank(generator, 1) + 0.5 * noise(generator, 1)[0]
    u, s, vh = torch.linalg.svd(gradient)
    for _ in range(10):
        run.states[0].errors.clear()  # leaves the basis as the only thing that is learnt
        mean = run.average([gradient])

    assert relative_error(mean, s[0] * u[:, :1] @ vh[:1]) < 1e-4


def test_a_trainer_keeps_its_own_residual_and_not_its_distance_from_the_mean(generator):
    run, gradient = Run(2, rank=1), low_rank(generator, 1)
    for _ in range(20):
        run.average([3 * gradient, -gradient])

    assert max(error.norm() for error in run.errors()) < 1e-4 * gradient.norm()


def test_weight_zero_keeps_its_error_buffer_and_follows_the_basis(generator):
    run = Run(2, rank=2)
    run.average(noise(generator, 2), [1.0, 5.0])
    before = run.errors()[1]

    run.average([noise(generator, 1)[0], torch.full(SHAPE, torch.nan)], [1.0, 0.0])

    assert torch.equal(run.errors()[1], before)
    assert torch.equal(run.states[0].bases["w"], run.states[1].bases["w"])


def test_matrices_in_one_batch_come_out_as_they_would_alone(generator):
    tensors = dict(zip("abc", noise(generator, 3), strict=True))
    alone = {name: Run(1, rank=2).average([tensor]) for name, tensor in tensors.items()}

    batched = PowerSgd(Payload(tensors), 1.0, 2, CompressorState(dict.fromkeys(tensors, SHAPE)))
    batched.expand(means_of([batched], [1.0]), Payload(tensors))

    torch.testing.assert_close(tensors, alone)


@pytest.mark.parametrize(
    ("shape", "rank", "matrix"),
    [
        ((256, 784), 4, (256, 784)),
        ((64, 32, 3, 3), 4, (64, 288)),
        ((), 1, None),
        ((10_000,), 1, None),
        ((10_000, 1), 1, None),
        ((0, 10_000), 1, None),
        ((8, 8), 1, None),
        ((256, 784), 300, None),
    ],
)
def test_only_what_would_shrink_is_factored(shape, rank, matrix):
    assert as_matrix(shape, rank) == matrix


@given(seeds, st.integers(0, 4), st.sampled_from([1e-30, 1.0, 1e30]))
def test_columns_become_orthonormal_and_keep_their_span_however_dependent(seed, true_rank, scale):
    factor = scale * low_rank(torch.Generator().manual_seed(seed), true_rank)[:, :4]

    u = orthonormalise(factor)

    torch.testing.assert_close(u.T @ u, torch.eye(4), rtol=0, atol=1e-6)
    torch.testing.assert_close(u @ (u.T @ factor), factor, rtol=0, atol=1e-5 * scale)


def test_rounding_does_not_choose_the_missing_directions(generator):
    factor = torch.randn(48, 1, generator=generator, dtype=torch.float64).expand(48, 4)
    as_on_another_blas = factor * (1 + 1e-16 * torch.randn(48, 4, generator=generator, dtype=torch.float64))

    assert not torch.equal(factor, as_on_another_blas)
    torch.testing.assert_close(orthonormalise(factor), orthonormalise(as_on_another_blas), rtol=0, atol=1e-6)
