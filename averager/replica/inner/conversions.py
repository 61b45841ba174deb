"""Common values in an optimizer's state that are not plain, but are made of plain ones."""

import random
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


class _Conversion(NamedTuple):
    kind: type
    take_apart: Callable[[Any], Any]
    put_together: Callable[[Any], Any]


def _python_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _bit_generator(state: Any) -> np.random.BitGenerator:
    bits: np.random.BitGenerator = _BIT_GENERATORS[state["bit_generator"]]()
    bits.state = state
    return bits


def _random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState(_bit_generator(state))
    generator.set_state(state)  # it also holds a spare normal value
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
    "<numpy generator>": _Conversion(
        np.random.Generator,
        lambda generator: generator.bit_generator.state,
        lambda state: np.random.Generator(_bit_generator(state)),
    ),
    "<numpy random state>": _Conversion(np.random.RandomState, lambda source: source.get_state(False), _random_state),
}
