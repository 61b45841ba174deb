"""Common values in an optimizer's state that are not plain, but are made of plain ones."""

import random
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class _Conversion(NamedTuple):
    kind: type
    take_apart: Callable[[Any], Any]
    put_together: Callable[[Any], Any]


def _python_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _numpy_generator(state: Any) -> np.random.Generator:
    generator = np.random.default_rng()
    generator.bit_generator.state = state
    return generator


CONVERSIONS = {
    "<deque>": _Conversion(deque, lambda queue: (list(queue), queue.maxlen), lambda parts: deque(*parts)),
    "<set>": _Conversion(set, dict.fromkeys, set),
    "<array>": _Conversion(np.ndarray, lambda array: (array.tolist(), array.dtype.str), lambda parts: np.array(*parts)),
    "<torch generator>": _Conversion(
        torch.Generator,
        lambda generator: (generator.device.type, generator.get_state().tolist()),
        lambda parts: torch.Generator(parts[0]).set_state(torch.tensor(parts[1], dtype=torch.uint8, device="cpu")),
    ),
    "<python generator>": _Conversion(random.Random, random.Random.getstate, _python_generator),
    "<numpy generator>": _Conversion(np.random.Generator, lambda source: source.bit_generator.state, _numpy_generator),
}
