"""The compressor's state as plain values and tensors, so that it loads with `weights_only=True`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from averager.compression.compressors.base import CompressorState, shapes_of
from averager.compression.compressors.powersgd import as_matrix
from averager.compression.devices import finish_all_streams
from averager.errors import ConfigError, MismatchError
from averager.text import rank_in_words
from averager_client._rounds.keys import KeyState

FORMAT = "averager.compressor"
VERSION = 1


def save_states(rank: int, keys: Mapping[str, KeyState]) -> dict[str, Any]:
    saved: dict[str, dict[str, Any]] = {}
    for name, key in keys.items():
        with key.state_lock:
            if state := key.state:
                finish_all_streams(state.errors.values())  # `average_async` writes them on another thread
                saved[name] = {"shapes": {name: list(shape) for name, shape in state.shapes.items()}}
                saved[name] |= {"weight": state.weight, "errors": _copies(state.errors), "bases": _copies(state.bases)}
                saved[name] |= {"earlier_weights": dict(state.earlier_weights)} if state.earlier_weights else {}
    return {"format": FORMAT, "version": VERSION, "rank": rank, "keys": saved}


def load_states(state: object, rank: int, *, in_fragments: bool = False) -> dict[str, CompressorState]:
    """Checks the whole state before any of it is used. A fragment that has never been sent has no buffers."""
    state = require_format(state, FORMAT, VERSION, "Averager")
    with reading():
        if state["rank"] != rank:
            saved, current = map(rank_in_words, (state["rank"], rank))
            raise MismatchError(f"The state was saved with {saved}, and this Averager uses {current}.")
        return {key: _load_state(saved, rank, in_fragments) for key, saved in state["keys"].items()}


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"The state is damaged: {type(error).__name__}: {error}.") from None


def require_format(state: object, name: str, version: int, owner: str) -> Mapping[str, Any]:
    if not isinstance(state, Mapping) or state.get("format") != name:
        raise ConfigError(f"Expected what {owner}.state_dict() returns, found another {type(state).__name__}.")
    if state.get("version") not in range(1, version + 1):
        raise ConfigError(
            f"The state has format version {state.get('version')!r}, and this release reads up to {version}. "
            "Upgrade Averager."
        )
    return state


def _load_state(saved: Mapping[str, Any], rank: int, in_fragments: bool) -> CompressorState:
    shapes = {name: tuple(map(int, shape)) for name, shape in saved["shapes"].items()}
    state = CompressorState(shapes, float(saved["weight"]), _copies(saved["errors"]), _copies(saved["bases"]))
    errors = {name: size for name, shape in shapes.items() if (size := as_matrix(shape, rank))} if rank else shapes
    bases = {name: (n, rank) for name, (_, n) in errors.items()} if rank else {}
    # A trainer that has only ever received has no error buffers.
    for tensors, expected in (state.bases, bases), (state.errors, errors if state.errors else {}):
        found = shapes_of(tensors)
        if not (found.items() <= expected.items() if in_fragments else found == expected):
            raise ValueError("its buffers do not fit its shapes")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("a buffer is not finite")
    state.earlier_weights = {name: float(weight) for name, weight in saved.get("earlier_weights", {}).items()}
    for weight in state.weight, *state.earlier_weights.values():
        if not 0 < weight < float("inf"):
            raise ValueError(f"its weight is {weight}")
    return state


def _copies(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    layout = torch.contiguous_format
    return {name: t.detach().to("cpu", torch.float32, copy=True, memory_format=layout) for name, t in tensors.items()}
