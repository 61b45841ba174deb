"""Dealing a model's tensors into the fragments that DiLoCo's outer steps send in turn."""

import heapq

from averager.compression.compressors.base import Named


def fragment_at(step: int, tensors: Named, count: int) -> Named:
    """The tensors that the step after this many carries, in their own order."""
    if count <= 1:
        return tensors
    loads, chosen = [(0, 0, index) for index in range(min(count, len(tensors)))], set()
    for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
        values, members, lightest = loads[0]
        heapq.heapreplace(loads, (values + tensors[name].numel(), members + 1, lightest))
        if lightest == step % count:
            chosen.add(name)
    return {name: tensor for name, tensor in tensors.items() if name in chosen}
