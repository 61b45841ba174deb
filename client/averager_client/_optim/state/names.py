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


def parameter_names(model: torch.nn.Module) -> dict[str, str]:
    """The plain name behind each parameter's key in the bare model's `state_dict()`. A tied one has several keys."""
    plain = {id(parameter): name for name, parameter in by_plain_name(dict(model.named_parameters())).items()}
    return {_without(_WRAPPERS, key): plain[id(p)] for key, p in _bare(model).named_parameters(remove_duplicate=False)}


def buffer_names(model: torch.nn.Module) -> dict[str, str]:
    """The same for the buffers that have values."""
    places = {(id(module), own): name for name, (module, own) in buffer_places(dict(model.named_modules())).items()}
    return {
        _without(_WRAPPERS, f"{path}.{own}".lstrip(".")): places[id(module), own]
        for path, module in _bare(model).named_modules(remove_duplicate=False)
        for own, buffer in list(module._buffers.items())
        if buffer is not None and (id(module), own) in places
    }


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


def _bare(model: torch.nn.Module) -> torch.nn.Module:
    while isinstance(model, DataParallel | DistributedDataParallel) or "_orig_mod" in model._modules:
        [model] = model.children()
    return model


def _without(wrappers: Container[str], name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in wrappers) or name
