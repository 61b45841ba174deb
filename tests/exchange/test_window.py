from types import SimpleNamespace

import pytest

from averager.exchange.window import Windows
from averager.wire import pb

MIB = 2**20
RANGES = 1024


def plan_of(size_bytes, *, is_forecast=True):
    return pb.Plan(shares=[{"stop": size_bytes // 4}], result_dtype=pb.DTYPE_FLOAT32, is_forecast=is_forecast)


def window_bytes(windows, size_bytes, **options):
    return windows.ranges_ahead(plan_of(size_bytes, **options), RANGES) * size_bytes / RANGES


def learn(windows, *, round_trip):
    """4 MiB have arrived in a second."""
    windows.learn(plan_of(4 * MIB), {"a": SimpleNamespace(round_trip_seconds=round_trip, first_at=5, last_at=6)})


@pytest.mark.parametrize(("size", "window"), [(4, 2), (32, 4), (1024, 8)])
def test_unmeasured_it_is_an_eighth_of_the_vector_within_2_to_8_mib(size, window):
    assert window_bytes(Windows(), size * MIB) == window * MIB


@pytest.mark.parametrize(("round_trip", "window"), [(0.001, 0.5), (0.125, 1), (1, 2)])
def test_under_a_forecast_it_shrinks_to_two_round_trips(round_trip, window):
    learn(windows := Windows(), round_trip=round_trip)
    assert window_bytes(windows, 4 * MIB) == window * MIB
    assert window_bytes(windows, 4 * MIB, is_forecast=False) == 2 * MIB


def test_a_queue_that_lengthens_one_round_trip_hardly_widens_it():
    learn(windows := Windows(), round_trip=0.125)
    learn(windows, round_trip=1)
    assert window_bytes(windows, 4 * MIB) == pytest.approx(1.1 * MIB, rel=0.01)
