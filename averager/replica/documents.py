"""Trees of plain values and typed tensors as bytes. Nothing in one is ever executed.

A document is: the header's length (8 bytes, little-endian), the header, each tensor's and byte string's raw bytes in
the header's order, and the SHA-256 of all that. The header is JSON: [version, tree], where the tree holds scalars as
they are and all else as ["list" | "tuple", items], ["dict", pairs], ["bytes", length] or ["tensor", dtype, shape].
"""

import hashlib
import json
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from averager.errors import OverLimit, ProtocolError
from averager.replica.trees import tensors_in

VERSION = 1
HASH_BYTES = 32
_LONGEST_HEADER = 64 * 2**20
_SKIPPED_AT_ONCE = 2**20  # bytes
_SCALARS = (type(None), bool, int, float, str)
_DTYPE_NAMES = """
    float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64 complex128
    int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool
"""
_DTYPES = {name: getattr(torch, name) for name in _DTYPE_NAMES.split()}

Blob = bytearray | torch.Tensor
MakeBlob = Callable[[list[Any], int], object]  # from its entry in the header, and its size


class NotPlain(TypeError):
    pass


@dataclass(frozen=True)
class Span:
    """Stands for a tensor or byte string that has not been read: its entry in the header, and where its bytes lie."""

    entry: list[Any]
    start: int
    stop: int


def plain_copy(tree: Any) -> Any:
    """A deep copy on the CPU, of nothing but what a document and `weights_only=True` can hold."""
    if type(tree) in (list, tuple):
        return type(tree)(map(plain_copy, tree))
    if type(tree) in (dict, OrderedDict, defaultdict):
        return {plain_copy(key): plain_copy(value) for key, value in tree.items()}
    if isinstance(value := plain_value(tree), torch.Tensor):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return value


def plain_value(value: Any) -> Any:
    """A scalar or a dense tensor, not copied."""
    if isinstance(value, np.generic):
        value = value.item()
    is_dense = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    if type(value) in _SCALARS or (is_dense and value.dtype in _DTYPES.values()):
        return value
    raise NotPlain(f"a value of type {type(value).__name__}")


def plain_part(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the entries that are not plain, such as functions."""
    part = {}
    for key, value in mapping.items():
        with suppress(NotPlain):
            part[key] = plain_copy(value)
    return part


class Document:
    """The tree must not change while its bytes are being read. An outline's document has only its `header`."""

    def __init__(self, tree: Any) -> None:
        self._blobs: list[bytes | memoryview | torch.Tensor] = []
        header = json.dumps([VERSION, self._describe(tree)]).encode()
        self.header = len(header).to_bytes(8, "little") + header
        self._blobs.insert(0, self.header)
        self.size_bytes = sum(len(blob) if isinstance(blob, bytes) else blob.nbytes for blob in self._blobs)

    def pieces(self, piece_bytes: int) -> Iterator[bytes]:
        digest, pending = hashlib.sha256(), bytearray()
        for blob in self._blobs:
            view = _raw(blob)
            for first in range(0, len(view), piece_bytes):
                digest.update(piece := view[first : first + piece_bytes])
                pending += piece
                if len(pending) >= piece_bytes:
                    yield bytes(pending)
                    pending.clear()
        yield bytes(pending) + digest.digest()

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for blob in self._blobs:
            digest.update(_raw(blob))
        return digest.digest()

    def _describe(self, tree: Any) -> Any:
        if isinstance(tree, Span):
            return tree.entry
        if isinstance(tree, torch.Tensor):
            self._blobs.append(tree)
            return ["tensor", str(tree.dtype).removeprefix("torch."), list(tree.shape)]
        if isinstance(tree, bytes | bytearray | memoryview):
            self._blobs.append(memoryview(tree))
            return ["bytes", len(tree)]
        if isinstance(tree, dict):
            return ["dict", [[self._describe(key), self._describe(value)] for key, value in tree.items()]]
        if isinstance(tree, list | tuple):
            return [type(tree).__name__, [self._describe(item) for item in tree]]
        return tree


class Reader:
    """Reads documents from a stream of pieces. `more` returns no pieces at the stream's end."""

    def __init__(self, more: Callable[[], list[bytes]], largest_bytes: int) -> None:
        self._more = more
        self._largest_bytes = largest_bytes
        self._buffer = memoryview(b"")
        self._digest = hashlib.sha256()
        self.size_bytes = self.read_bytes = 0  # of the document being read

    def read(self, preview: Callable[[Any], None] = lambda _: None) -> Any:
        """Returns a tree only once it is whole and matches its hash. Byte strings come back as `bytearray`.

        `preview` sees the tree before its tensors have values. It may raise to save reading them, and the tensors
        that it takes out of the tree take no memory.
        """
        blobs: list[Blob] = []

        def allocate(entry: list[Any], size: int) -> Blob:
            is_bytes = entry[0] == "bytes"
            blobs.append(bytearray(size) if is_bytes else torch.empty(entry[2], dtype=_DTYPES[entry[1]], device="cpu"))
            return blobs[-1]

        tree = self._read_header(allocate)
        preview(tree)
        wanted = set(map(id, tensors_in(tree)))
        for blob in blobs:
            if isinstance(blob, bytearray):
                self._fill(memoryview(blob))
            elif id(blob) in wanted:
                self._fill(_flat_bytes(blob).numpy().data)
            else:
                for first in range(0, blob.nbytes, _SKIPPED_AT_ONCE):
                    self._take(min(blob.nbytes - first, _SKIPPED_AT_ONCE))
        if self._digest.digest() != self._take(HASH_BYTES):
            raise ProtocolError("a document does not match its hash")
        return tree

    def outline(self) -> Any:
        """Reads only a header, unchecked, and returns its tree with a `Span` for each tensor and byte string."""

        def locate(entry: list[Any], size: int) -> Span:
            stop = self.read_bytes + self.size_bytes
            return Span(entry, stop - size, stop)

        return self._read_header(locate)

    def _read_header(self, make_blob: MakeBlob) -> Any:
        self._digest, self.size_bytes, self.read_bytes = hashlib.sha256(), 0, 0
        length = int.from_bytes(self._take(8), "little")
        if length > _LONGEST_HEADER:
            raise ProtocolError(f"a document's header has {length} bytes, and the limit is {_LONGEST_HEADER}")
        try:
            version, skeleton = json.loads(self._take(length))
            if version != VERSION:
                raise ProtocolError(f"a document has version {version!r}, and this release reads {VERSION}")
            return self._build(skeleton, make_blob)
        except (ValueError, TypeError, KeyError, RecursionError, RuntimeError, OverflowError) as error:
            raise ProtocolError(f"a document's header is malformed: {error}") from None

    def _build(self, node: Any, make_blob: MakeBlob) -> Any:
        match node:
            case ["tensor", str(name), list(shape)] if all(type(n) is int and n >= 0 for n in shape):
                return make_blob(node, self._reserve(math.prod(shape) * _DTYPES[name].itemsize))
            case ["bytes", int(length)] if length >= 0:
                return make_blob(node, self._reserve(length))
            case ["dict", list(pairs)]:
                return {self._build(key, make_blob): self._build(value, make_blob) for key, value in pairs}
            case ["list" | "tuple" as kind, list(items)]:
                return (list if kind == "list" else tuple)(self._build(item, make_blob) for item in items)
            case _ if type(node) in _SCALARS:
                return node
        raise ValueError("an entry is of no known kind")

    def _reserve(self, size: int) -> int:
        self.size_bytes += size
        if self.size_bytes > self._largest_bytes:
            raise OverLimit(f"a document is larger than {self._largest_bytes} bytes, far beyond this model's state")
        return size

    def _take(self, size: int) -> bytearray:
        data = bytearray(size)
        self._fill(memoryview(data))
        return data

    def _fill(self, target: memoryview) -> None:
        while target:
            while not self._buffer:
                if not (pieces := self._more()):
                    raise ProtocolError("the transfer broke off")
                self._buffer = memoryview(b"".join(pieces))
            size = min(len(target), len(self._buffer))
            piece, self._buffer = self._buffer[:size], self._buffer[size:]
            target[:size] = piece
            self._digest.update(piece)
            self.read_bytes += size
            target = target[size:]


def _raw(blob: bytes | memoryview | torch.Tensor) -> memoryview:
    # This may be the model's own memory, which `.numpy()` would make unresizable for good.
    return np.from_dlpack(_flat_bytes(blob)).data if isinstance(blob, torch.Tensor) else memoryview(blob)


def _flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    flat = tensor.detach().cpu().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)  # a lone value is contiguous with any stride
