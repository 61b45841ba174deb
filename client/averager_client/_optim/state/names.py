"""A tensor's name in a replica is its name in the model, without the wrappers that only some trainers may use."""

from collections.abc import Container, Mapping
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

T = TypeVar("T")
Place = tuple[torch.nn.Module, str]

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}  # torch.compile's, and activation checkpointing's
_DATA_PARALLEL = "module"  # a model may use this name itself, so it stays where it tells two tensors apart


def by_plain_name(named: Mapping[str, T]) -> dict[str, T]:
    """Sorted by name."""
    for wrappers in {*_WRAPPERS, _DATA_PARALLEL}, _WRAPPERS, ():
        plain = {_without(wrappers, name): value for name, value in named.items()}
        if len(plain) == len(named):
            break
    return {name: plain[name] for name in sorted(plain)}


def own_names(model: torch.nn.Module) -> dict[str, str]:
    """The plain name behind each key of the bare model's `state_dict()`. A tied tensor has several keys."""
    plain = {id(parameter): name for name, parameter in by_plain_name(dict(model.named_parameters())).items()}
    places = {(id(module), own): name for name, (module, own) in buffer_places(dict(model.named_modules())).items()}
    while isinstance(model, DataParallel | DistributedDataParallel) or "_orig_mod" in model._modules:
        [model] = model.children()
    names = {key: plain[id(parameter)] for key, parameter in model.named_parameters(remove_duplicate=False)}
    for path, module in model.named_modules(remove_duplicate=False):
        held = [own for own, buffer in list(module._buffers.items()) if buffer is not None]
        names |= {f"{path}.{own}".lstrip("."): places[id(module), own] for own in held if (id(module), own) in places}
    return {_without(_WRAPPERS, key): name for key, name in names.items()}


def buffer_places(modules: Mapping[str, torch.nn.Module]) -> dict[str, Place]:
    """Of the persistent buffers, by plain name."""
    places = {
        f"{path}.{own}".lstrip("."): (module, own)
        for path, module in modules.items()
        for own in list(module._buffers)
        if own not in module._non_persistent_buffers_set
    }
    return by_plain_name(places)


def with_plain_names(checkpoint: Any) -> Any:
    """The first release left activation checkpointing's wrapper in the names that it saved."""
    if isinstance(checkpoint, Mapping):
        return {with_plain_names(key): with_plain_names(value) for key, value in checkpoint.items()}
    if isinstance(checkpoint, list):
        return list(map(with_plain_names, checkpoint))
    return _without(_WRAPPERS, checkpoint) if isinstance(checkpoint, str) else checkpoint


def _without(wrappers: Container[str], name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in wrappers) or name
