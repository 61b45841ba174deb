"""Manifests: their digest, their pages, and the first difference between two."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

from averager.v1 import tensor_pb2 as pb

_PAGE_TENSORS = 1000


def digest_of(manifest: Sequence[pb.TensorSpec]) -> bytes:
    """Covers names and shapes. Dtypes may differ between trainers, and the rank is compared apart."""
    return hashlib.blake2b(repr(_shapes(manifest)).encode(), digest_size=16).digest()


def paginate(digest: bytes, manifest: Sequence[pb.TensorSpec]) -> Iterator[pb.ManifestPage]:
    for first in range(0, max(len(manifest), 1), _PAGE_TENSORS):
        tensors = manifest[first : first + _PAGE_TENSORS]
        yield pb.ManifestPage(digest=digest, tensors=tensors, last=first + _PAGE_TENSORS >= len(manifest))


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
    return [(spec.name, tuple(spec.shape)) for spec in manifest if spec.kind != pb.KIND_POWERSGD_Q]
