"""Manifests: their digest, their pages, and the first difference between two."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from averager import limits
from averager.errors import MismatchError, OverLimit
from averager.wire import pb

_PAGE_TENSORS = 500
_ENTRIES_A_TENSOR = 2


class ManifestBuilder:
    """A manifest whose pages are arriving."""

    def __init__(self) -> None:
        self.specs: list[pb.TensorSpec] = []
        self._size_bytes = 0

    def add(self, page: pb.ManifestPage) -> None:
        self._size_bytes += page.ByteSize()
        if self._size_bytes > limits.MANIFEST_BYTES:
            raise OverLimit(f"a manifest may have {limits.MANIFEST_BYTES:,} bytes")
        if len(self.specs) + len(page.tensors) > _ENTRIES_A_TENSOR * limits.TENSORS:
            raise OverLimit(f"a round may have {limits.TENSORS:,} tensors")
        for spec in page.tensors:
            if excess := exceeded_limit(spec.name, len(spec.shape)):
                raise OverLimit(excess)
        self.specs += page.tensors


def exceeded_limit(name: str, dimensions: int) -> str | None:
    if len(name) > limits.TENSOR_NAME_CHARACTERS:
        return f"the name of tensor {name[:40]!r}… has more than {limits.TENSOR_NAME_CHARACTERS:,} characters"
    if dimensions > limits.DIMENSIONS:
        return f"tensor {name!r} has {dimensions} dimensions, and the limit is {limits.DIMENSIONS}"
    return None


def digest_of(manifest: Sequence[pb.TensorSpec]) -> bytes:
    """Covers names and shapes. Dtypes may differ between trainers, and the rank is compared apart."""
    return hashlib.blake2b(repr(_shapes(manifest)).encode(), digest_size=16).digest()


def paginate(digest: bytes, manifest: Sequence[pb.TensorSpec]) -> Iterator[pb.ManifestPage]:
    for first in range(0, max(len(manifest), 1), _PAGE_TENSORS):
        tensors = manifest[first : first + _PAGE_TENSORS]
        yield pb.ManifestPage(digest=digest, tensors=tensors, last=first + _PAGE_TENSORS >= len(manifest))


def require_same_model(saved: Mapping[str, Sequence[int]], current: Mapping[str, Sequence[int]]) -> None:
    if saved != current:
        there, here = ([pb.TensorSpec(name=n, shape=s) for n, s in shapes.items()] for shapes in (saved, current))
        raise MismatchError(f"The loaded state is for another model: {first_difference(there, here)}.")


def first_difference(expected: Sequence[pb.TensorSpec], found: Sequence[pb.TensorSpec]) -> str:
    """Compares a trainer's tensors (`found`) with its run's, in words for that trainer."""
    theirs, ours = dict(_shapes(expected)), dict(_shapes(found))
    for name in itertools.chain(theirs, ours):
        if name not in ours:
            return f"tensor {name!r} of shape {theirs[name]} is missing here"
        if name not in theirs:
            return f"tensor {name!r} of shape {ours[name]} is here only"
        if theirs[name] != ours[name]:
            return f"tensor {name!r} has shape {ours[name]} here, and {theirs[name]} there"
    return "the tensors are in another order"


def _shapes(manifest: Sequence[pb.TensorSpec]) -> list[tuple[str, tuple[int, ...]]]:
    """Each tensor once, though it has an entry for each phase that carries it."""
    return list({spec.name: tuple(spec.shape) for spec in manifest}.items())
