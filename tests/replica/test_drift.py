import math

import numpy as np
import pytest
import torch

from averager.replica.drift import DriftDetector
from averager.replica.sketch import sketch
from averager.wire.step_metadata import LARGEST_DRIFT, distance


def verdicts(*gaps):
    return list(map(DriftDetector(is_elementwise=False).observe, gaps))


def test_a_gap_that_grows_gradually_is_drift_only_beyond_the_bound():
    assert verdicts(3e-6, 2e-5, 1e-4, 5e-4, 3e-3, 9e-3, 1.1e-2) == [False] * 6 + [True]


def test_a_jump_is_drift_also_among_coarse_rounding():
    assert verdicts(1e-4, 1e-4, 2e-4, 5e-3) == [True, False, False, True]


@pytest.mark.parametrize("edit", [1e-3, 100, math.inf, math.nan])
def test_the_limit_is_tight_again_after_a_single_edit(edit):
    assert verdicts(edit, *[0] * 14, 2e-5) == [True, *[False] * 14, True]


def test_an_elementwise_optimizer_never_gets_a_looser_limit():
    assert list(map(DriftDetector(is_elementwise=True).observe, [2e-3, 2e-3, 2e-5, 5e-6])) == [True, True, True, False]


def test_a_gap_beyond_the_bound_is_never_tolerated():
    assert all(verdicts(*[2 * LARGEST_DRIFT] * 5))


@pytest.mark.parametrize("seed", range(20))
def test_the_noise_of_a_sketch_does_not_look_like_a_jump(seed):
    random, projections, reloads = np.random.RandomState(seed), np.zeros(4), 0
    detector = DriftDetector(is_elementwise=False)
    for _ in range(1000):
        projections += 1.2e-4 * random.randn(4)
        if detector.observe(distance([1, *projections], [1, 0, 0, 0, 0])):
            projections[:], reloads = 0, reloads + 1
    assert reloads == 1


def test_a_sketch_has_the_values_that_the_first_release_computes():
    tensors = [(torch.arange(size) ** 2 % 257 - 128) / 64 for size in (5, 3000, 1_100_000)]
    assert sketch(tensors) == pytest.approx([1269.482, 149.484, 1135.359, -2843.766, 229.391], rel=1e-4)
