"""The quality benchmark in its quick form: two trainers, one seed and short runs.

It is deterministic, since a sum of two does not depend on their order.
"""

import functools

import pytest

from benchmarks.quality_tasks import Digits
from benchmarks.quality_training import CODECS, train_with_averager

EXACT, *LOSSY = CODECS


@functools.cache
def train(codec, steps):
    return train_with_averager(Digits(steps, batch_size=64), seed=0, codec=codec, trainers=2)


@pytest.mark.parametrize("codec", LOSSY)
def test_a_codec_sends_less_and_stays_within_a_point_of_exact(codec):
    # At one direction a step, error feedback needs the benchmark's full length to catch up.
    steps = 150 if codec == "powersgd:1" else 60
    exact, lossy = train(EXACT, steps), train(codec, steps)

    assert exact.score > 90
    assert lossy.score == pytest.approx(exact.score, abs=1)
    assert lossy.bytes_a_step < 0.55 * exact.bytes_a_step
