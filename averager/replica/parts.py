"""Going through a model a few tensors at a time, so that temporaries are a small part of its size."""

from collections.abc import Iterator

from averager.compression.compressors.base import Named

_PARTS = 16
_SMALLEST_PART = 2**17  # values


def parts_of(tensors: Named) -> Iterator[list[str]]:
    """Their names, in order. A part may always be as large as the largest tensor."""
    sizes = {name: tensor.numel() for name, tensor in tensors.items()}
    limit = max(sum(sizes.values()) / _PARTS, _SMALLEST_PART, *sizes.values())
    names, values = list[str](), 0
    for name, size in sizes.items():
        if names and values + size > limit:
            yield names
            names, values = [], 0
        names.append(name)
        values += size
    if names:
        yield names
