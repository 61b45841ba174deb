import pytest

from averager.v1 import tensor_pb2 as pb
from averager.wire.manifests import digest_of, first_difference, paginate


def manifest(dtype=pb.DTYPE_FLOAT32, **shapes):
    return [pb.TensorSpec(name=n, shape=shape, source_dtype=dtype, wire_dtype=dtype) for n, shape in shapes.items()]


def test_dtypes_do_not_change_the_digest():
    assert digest_of(manifest(w=(2, 3))) == digest_of(manifest(pb.DTYPE_BFLOAT16, w=(2, 3)))


@pytest.mark.parametrize(
    ("found", "difference"),
    [
        (manifest(w=(3, 2), b=()), "tensor 'w' has shape (3, 2) here, and (2, 3) there"),
        (manifest(w=(2, 3), b=(1,)), "tensor 'b' has shape (1,) here, and () there"),
        (manifest(w=(2, 3)), "tensor 'b' of shape () is missing here"),
        (manifest(w=(2, 3), b=(), c=(4,)), "tensor 'c' of shape (4,) is here only"),
        (manifest(b=(), w=(2, 3)), "the tensors are in another order"),
    ],
)
def test_a_difference_changes_the_digest_and_is_named(found, difference):
    expected = manifest(w=(2, 3), b=())
    assert digest_of(found) != digest_of(expected)
    assert first_difference(expected, found) == difference


@pytest.mark.parametrize(("tensors", "page_count"), [(0, 1), (1, 1), (500, 1), (501, 2), (1000, 2)])
def test_pages_hold_the_manifest_and_only_the_last_says_so(tensors, page_count):
    whole = manifest(**{f"t{index}": (index,) for index in range(tensors)})
    pages = list(paginate(b"digest", whole))

    assert [spec for page in pages for spec in page.tensors] == whole
    assert [(page.digest, page.last) for page in pages] == [(b"digest", False)] * (page_count - 1) + [(b"digest", True)]
