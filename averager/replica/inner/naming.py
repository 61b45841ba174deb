"""An optimizer's state refers to parameters, and a snapshot to their names. This translates both ways."""

import copy
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

import torch

from averager.replica.documents import NotPlain, plain_value
from averager.replica.inner.conversions import CONVERSIONS
from averager.replica.weights import Weights, laid_out_like

# What is not plain itself becomes a pair of a tag and a plain value.
_PARAMETER, _PARAMETER_ID = "<parameter>", "<id of parameter>"


def parameter_key(name: str) -> tuple[str, str]:
    return _PARAMETER, name


def parameter_name(key: object) -> str | None:
    """The inverse of `parameter_key`, and None for any other key."""
    return key[1] if isinstance(key, tuple) and len(key) == 2 and key[0] == _PARAMETER else None


class Naming:
    def __init__(self, weights: Weights, optimized: Container[int], saved_dtypes: Mapping[str, torch.dtype]) -> None:
        """`optimized` are ids of parameters. `saved_dtypes` are the weights' where the state to place was made."""
        self._parameters, self._values = weights.parameters, weights.values
        self._names = {id(parameter): name for name, parameter in weights.parameters.items()}
        self._optimized, self._saved_dtypes = optimized, saved_dtypes

    def is_frozen(self, key: object) -> bool:
        """Some optimizers make state for frozen parameters too, and it never changes."""
        return id(key) in self._optimized and id(key) not in self._names

    def named(self, tree: Any) -> Any:
        """Tensors are not copied. Raises `NotPlain`."""
        if id(tree) in self._names:
            return parameter_key(self._names[id(tree)])
        if self.is_frozen(tree):
            raise NotPlain("a frozen parameter")
        if isinstance(tree, dict):
            return {self._named_key(key): self.named(value) for key, value in tree.items() if not self.is_frozen(key)}
        if type(tree) in (list, tuple):
            return type(tree)(map(self.named, tree))
        for tag, conversion in CONVERSIONS.items():
            if type(tree) is conversion.kind:
                return tag, self.named(conversion.take_apart(tree))
        return plain_value(tree)

    def plain_part(self, mapping: Mapping[str, Any]) -> dict[str, Any]:
        part = {}
        for key, value in mapping.items():
            with suppress(NotPlain):
                part[key] = self.named(value)
        return part

    def check(self, tree: Any) -> None:
        """Raises for anything that would stop `placed`."""
        match tree:
            case tuple((str(tag), value)) if tag in CONVERSIONS:
                self.check(value)
                self.placed(tree)  # which makes a new value, and changes none
            case tuple((str(tag), str(name))) if tag in (_PARAMETER, _PARAMETER_ID) and name not in self._parameters:
                raise ValueError(f"the optimizer's state is for an unknown parameter, {name!r}")
            case dict() | list() | tuple():
                for branch in (*tree, *tree.values()) if isinstance(tree, dict) else tree:
                    self.check(branch)

    def placed(self, tree: Any, like: Any = None, owner: str | None = None) -> Any:
        """The inverse of `named`. A tensor goes where the one that it replaces is, or else where its `owner` is."""
        match tree:
            case torch.Tensor():
                return self._placed_tensor(tree, like, owner)
            case dict():
                return self._placed_dict(tree, like if isinstance(like, dict) else {}, owner)
            case tuple((str(tag), value)) if tag in CONVERSIONS:
                return CONVERSIONS[tag].put_together(self.placed(value, owner=owner))
            case tuple((str(tag), str(name))) if tag in (_PARAMETER, _PARAMETER_ID):
                return self._parameters[name] if tag == _PARAMETER else id(self._parameters[name])
            case list() | tuple():
                is_alike = isinstance(like, list | tuple) and len(like) == len(tree)
                pairs = zip(tree, like if is_alike else [None] * len(tree), strict=True)
                return type(tree)(self.placed(item, own, owner) for item, own in pairs)
        return tree

    def _named_key(self, key: Any) -> Any:
        if type(key) is int and key in self._names:
            return _PARAMETER_ID, self._names[key]
        if isinstance(key, torch.Tensor) and id(key) not in self._names:
            raise NotPlain("an entry for a tensor that is not one of the model's parameters")
        return self.named(key)

    def _placed_dict(self, saved: dict[Any, Any], like: dict[Any, Any], owner: str | None) -> dict[Any, Any]:
        placed = copy.copy(like)  # of the same type, such as defaultdict
        placed.clear()
        for saved_key, value in saved.items():
            key = self.placed(saved_key)
            of_key = self._names.get(key if type(key) is int else id(key), owner)
            is_count = saved_key == "step"
            placed[key] = self._placed_count(value, owner) if is_count else self.placed(value, like.get(key), of_key)
        return placed

    def _placed_count(self, count: Any, owner: str | None) -> Any:
        """Its dtype does not follow the parameter's."""
        return count.to(self._values[owner].device) if owner and isinstance(count, torch.Tensor) else count

    def _placed_tensor(self, tensor: torch.Tensor, like: Any, owner: str | None) -> torch.Tensor:
        if isinstance(like, torch.Tensor) and like.shape == tensor.shape:
            return like.copy_(tensor)  # the script or a compiled step may hold on to it
        weight = self._values[owner] if owner else next(iter(self._values.values()))
        if owner is None:
            return tensor.to(weight.device if tensor.dim() else "cpu")
        dtype = weight.dtype if tensor.dtype == self._saved_dtypes.get(owner) else tensor.dtype
        return laid_out_like(weight, tensor.to(weight.device, dtype))
