import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from averager import limits
from averager_client._data.shuffle import indices_at


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1), st.integers(0, 10**12))
def test_each_pass_has_every_index_once(length, seed, number):
    positions = range(number * length, (number + 1) * length)
    assert sorted(indices_at(positions, length, seed)) == list(range(length))


@given(st.integers(1, 50), st.integers(0, 200), st.integers(0, 200))
def test_the_order_does_not_depend_on_how_it_is_cut(length, cut, more):
    pieces = [*indices_at(range(cut), length, 1), *indices_at(range(cut, cut + more), length, 1)]
    assert pieces == list(indices_at(range(cut + more), length, 1))


def test_every_order_of_a_tiny_dataset_is_about_as_likely():
    orders = np.fromiter(indices_at(range(3 * 1200), 3, 1), int).reshape(-1, 3)
    counts = collections.Counter(map(tuple, orders))
    assert len(counts) == 6
    assert all(150 < count < 250 for count in counts.values())


@pytest.mark.parametrize("length", [10**4, 10**9, limits.DATASET_LENGTH])
def test_neighbouring_positions_have_unrelated_indices_from_all_over(length):
    indices = np.fromiter(indices_at(range(5000), length, 1), float) / length
    assert np.histogram(indices, 10, (0, 1))[0] == pytest.approx(500, abs=75)
    assert abs(np.corrcoef(indices[:-1], indices[1:])[0, 1]) < 0.05


def test_the_order_is_the_one_that_every_release_computes():
    assert list(indices_at(range(8, 14), 10, 5)) == [8, 2, 3, 8, 2, 7]
    assert list(indices_at(range(3), 10**9, 2**63)) == [270764165, 110057228, 565079250]
