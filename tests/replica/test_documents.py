import hashlib
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from averager.errors import ProtocolError
from averager.replica.documents import _DTYPES, Document, NotPlain, Reader, plain_copy
from tests.client.optim.learners import assert_same


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    wide = (50 * torch.randn([*shape, 2], generator=generator)).to(draw(st.sampled_from(list(_DTYPES.values()))))
    strided = wide[..., 1]
    return draw(st.sampled_from([strided, strided.contiguous(), strided.permute(list(range(len(shape)))[::-1])]))


def containers(items):
    keys = st.sampled_from(["", "list", "a.b"]) | st.integers() | st.tuples(st.integers())
    return st.lists(items, max_size=4) | st.tuples(items, items) | st.dictionaries(keys, items, max_size=4)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "tensor", "é\0"])
trees = st.recursive(scalars | tensors(), containers, max_leaves=6)


def encoded(tree):
    return b"".join(Document(tree).pieces(64))


def reader_of(*parts, largest_bytes=2**20):
    rest = iter(parts)
    return Reader(lambda: [part] if (part := next(rest, None)) is not None else [], largest_bytes)


def with_header(header):
    """Its hash is right."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    body = len(text).to_bytes(8, "little") + text
    return body + hashlib.sha256(body).digest()


@settings(max_examples=60)
@given(st.lists(trees, min_size=1, max_size=3), st.integers(1, 100))
def test_a_row_of_trees_comes_back_bit_for_bit_however_it_is_cut(row, part_bytes):
    parts = [part for tree in row for part in (*Document(tree).pieces(part_bytes), b"")]
    reader = reader_of(*parts)
    assert_same([reader.read() for _ in row], row)
    assert_same(plain_copy(row), row)


@settings(max_examples=60)
@given(trees, st.integers(0, 2**16), st.integers(1, 255))
def test_any_changed_byte_and_any_early_end_is_refused(tree, position, change):
    data = bytearray(encoded(tree))
    position %= len(data)
    with pytest.raises(ProtocolError, match="broke off"):
        reader_of(bytes(data[:position])).read()
    data[position] ^= change
    with pytest.raises(ProtocolError):
        reader_of(bytes(data)).read()


def test_byte_strings_come_back():
    assert reader_of(encoded([b"", b"\x00\xff"])).read() == [b"", b"\x00\xff"]


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        ([2, None], "version 2"),
        ([1, ["tensor", "float32", [2**40]]], "larger than"),
        ([1, ["bytes", 2**40]], "larger than"),
        ([1, ["tensor", "float32", [0, 2**80]]], "malformed"),
        ([1, ["tensor", "float32", [-1]]], "malformed"),
        ([1, ["tensor", "load", []]], "malformed"),
        ([1, ["dict", [[["list", []], 1]]]], "malformed"),
        ([1, ["pickle", "cos\nsystem"]], "malformed"),
        (b"[" * 100_000, "malformed"),
        (b"\xff", "malformed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_header_is_refused(header, reason):
    with pytest.raises(ProtocolError, match=reason):
        reader_of(with_header(header)).read()


def test_a_plain_copy_shares_nothing_and_holds_no_numpy():
    tensor = torch.zeros(2, requires_grad=True)
    copy = plain_copy({"tensor": tensor, "number": np.float64(0.5)})
    tensor.data += 1
    assert_same(copy, {"tensor": torch.zeros(2), "number": 0.5})


@pytest.mark.parametrize("odd", [print, {1}, torch.eye(2).to_sparse()], ids=["function", "set", "sparse"])
def test_what_is_not_plain_is_refused(odd):
    with pytest.raises(NotPlain):
        plain_copy({"inside": [odd]})
