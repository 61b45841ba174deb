from contextlib import suppress
from random import Random

import pytest

from averager.errors import AveragerError
from tests.fuzz.mutations import damaged_bytes
from tests.fuzz.targets import EXAMPLES, step_metadata


@pytest.mark.parametrize("target", EXAMPLES, ids=lambda target: target.__name__)
def test_a_decoder_takes_sound_input_and_refuses_damaged_input_by_name(target):
    random, refused = Random(0), 0
    for example in EXAMPLES[target]:
        target(example)
    for _ in range(600):
        data = damaged_bytes(random, random.choice(EXAMPLES[target]))
        refused += 1
        with suppress(AveragerError):
            target(data)
            refused -= 1
    assert refused > 100 or target is step_metadata  # which answers, and does not raise
