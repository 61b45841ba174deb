"""A tensor's name in a replica is its name in the model, without the wrappers that only some trainers may use."""

from collections.abc import Container, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}  # torch.compile's, and activation checkpointing's
_DATA_PARALLEL = "module"  # a model may use this name itself, so it stays where it tells two tensors apart


def by_plain_name(named: Mapping[str, T]) -> dict[str, T]:
    """Sorted by name."""
    for wrappers in {*_WRAPPERS, _DATA_PARALLEL}, _WRAPPERS, ():
        plain = {_without(wrappers, name): value for name, value in named.items()}
        if len(plain) == len(named):
            break
    return {name: plain[name] for name in sorted(plain)}


def with_plain_names(checkpoint: Any) -> Any:
    """The first release left activation checkpointing's wrapper in the names that it saved."""
    if isinstance(checkpoint, Mapping):
        return {with_plain_names(key): with_plain_names(value) for key, value in checkpoint.items()}
    if isinstance(checkpoint, list):
        return list(map(with_plain_names, checkpoint))
    return _without(_WRAPPERS, checkpoint) if isinstance(checkpoint, str) else checkpoint


def _without(wrappers: Container[str], name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in wrappers) or name
