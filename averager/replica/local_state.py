"""DiLoCo's inner state in a keeper's snapshot. It is one trainer's own, and soon far behind the weights."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from averager.replica.trees import tensors_in

Pair = tuple[torch.Tensor, torch.Tensor]

_VALUES_COMPARED = 256
_LARGEST_GAP = 0.5  # between an iterate and its weight, relative to the weight


def drop_local_state(snapshot: dict[str, Any]) -> None:
    """Leaves out what a newcomer is better off without. Torch's optimizers can start anew, and others may not."""
    if not snapshot["outer"]:
        return
    inner = snapshot["inner"]
    if snapshot.get("recipe", {}).get("optimizers") and "Adagrad" not in inner["type"]:  # it makes state only once
        inner |= {"state": {}, "layouts": {}}
    if inner["scheduler"] is None:  # the script sets its learning rate by hand, if at all
        for group in (group for part in (inner, *inner.get("optimizers", ())) for group in part["groups"]):
            group.pop("lr", None)


def iterates_in(snapshot: dict[str, Any]) -> list[Pair]:
    """The inner state's tensors that follow a weight, as Lookahead's slow ones do, each with that weight.

    If they were left behind, they would pull a newcomer back to the start. No momentum is anywhere near its weight.
    """
    weights, inner, by_key = snapshot["weights"], snapshot["inner"], defaultdict[str, list[Pair]](list)
    for name, entry in inner["state"].items():
        for key, value in entry.items():
            if isinstance(value, torch.Tensor) and value.shape == weights[name].shape:
                by_key[key].append((value, weights[name]))
    # One weight stands for all under a key, since nothing is near a bias that has started from zero.
    named = [pair for pairs in by_key.values() if _is_near(*max(pairs, key=lambda p: p[0].numel())) for pair in pairs]
    return named + _with_nearest_weights(tensors_in(inner.get("optimizers", [])), weights.values())


def _with_nearest_weights(tensors: Iterable[torch.Tensor], weights: Iterable[torch.Tensor]) -> list[Pair]:
    """For state that is not kept by parameter."""
    alike, pairs = defaultdict[torch.Size, list[torch.Tensor]](list), []
    for weight in weights:
        alike[weight.shape].append(weight)
    excerpts = {shape: torch.stack(list(map(_excerpt, group))) for shape, group in alike.items()}
    for tensor in (tensor for tensor in tensors if tensor.shape in alike):
        nearest = int((excerpts[tensor.shape] - _excerpt(tensor)).norm(dim=1).argmin())
        pairs.append((tensor, alike[tensor.shape][nearest]))
    return [pair for pair in pairs if _is_near(*pair)]


def _is_near(tensor: torch.Tensor, weight: torch.Tensor) -> bool:
    gap = (_excerpt(tensor) - _excerpt(weight)).norm()
    return tensor.is_floating_point() and bool(gap < _LARGEST_GAP * _excerpt(weight).norm())


def _excerpt(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_dense().flatten()[:: tensor.numel() // _VALUES_COMPARED | 1].float()
