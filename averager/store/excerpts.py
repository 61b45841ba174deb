"""Some of a record's first document, as a document of its own. Its tensors come from the file, and take no memory."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from averager.replica.documents import HASH_BYTES, Document
from averager.replica.trees import leaves
from averager.store.records import Record

Tree = dict[str, Any]


def excerpt(record: Record, prune: Callable[[Tree], None]) -> Iterator[bytes]:
    """`prune` takes entries out of the tree, and leaves the others in their order."""
    tree = _outline(record)
    sizes = _blob_sizes(tree)
    first = record.bounds[1] - HASH_BYTES - sum(sizes.values())
    spans = dict(zip(sizes, itertools.pairwise(itertools.accumulate(sizes.values(), initial=first)), strict=True))
    prune(tree)
    document, kept = Document(tree), _blob_sizes(tree)
    header, digest = next(document.pieces(document.size_bytes - sum(kept.values()))), hashlib.sha256()
    for piece in itertools.chain([header], record.bytes_in([spans[blob] for blob in kept])):
        digest.update(piece)
        yield piece
    yield digest.digest()


def _outline(record: Record) -> Tree:
    """Its tensors have no values. The whole file is checked on the way."""
    trees = []

    def take_out_everything(tree: Tree) -> None:
        trees.append(tree.copy())
        tree.clear()

    record.read(take_out_everything)
    return trees[0]


def _blob_sizes(tree: Tree) -> dict[int, int]:
    """By id, in the order in which a document has their bytes."""
    blobs = (leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor | bytearray))
    return {id(blob): len(blob) if isinstance(blob, bytearray) else blob.nbytes for blob in blobs}
