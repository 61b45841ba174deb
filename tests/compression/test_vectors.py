import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from averager.compression.chunks import decode, encode
from averager.compression.devices import to_host
from averager.compression.staging import Budget, EncodedVector
from averager.compression.vectors import TensorVector
from averager.errors import OverLimit
from averager.v1 import tensor_pb2 as pb
from averager.wire.vector import BLOCK, chunk_ranges
from tests import hardware, support
from tests.hardware.streams import double_late, in_a_stream_of_its_own

GAP = -1.0  # fills the memory between a strided tensor's values


@st.composite
def strided_tensors(draw):
    """Of any dtype and shape, 0-dim and empty included, with permuted dimensions and gaps between values."""
    shape = draw(st.lists(st.sampled_from([1, 2, 7, 16, 33, 0]), max_size=3) | st.sampled_from([[700], [2, 600]]))
    steps = [draw(st.integers(1, 2)) for _ in shape]
    dtype = draw(st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]))
    memory = torch.full([size * step for size, step in zip(shape, steps, strict=True)], GAP, dtype=dtype)
    tensor = memory[tuple(slice(None, None, step) for step in steps)].permute(draw(st.permutations(range(len(shape)))))
    return tensor.copy_(counting(math.prod(shape)).view(tensor.shape))


models = st.lists(strided_tensors(), max_size=4)
chunk_sizes = st.integers(1, 5).map(lambda blocks: blocks * BLOCK)


def counting(count):
    """Positive values that every dtype holds exactly, and whose period divides no shape."""
    return torch.arange(count).remainder(251).add(1).float()


def laid_end_to_end(tensors):
    padded = (torch.nn.functional.pad(t.flatten().float(), (0, -t.numel() % BLOCK)) for t in tensors)
    return torch.cat([torch.empty(0), *padded])


def ranges(length, step):
    return [(start, min(start + step, length)) for start in range(0, length, step)]


def as_chunks(values, chunk_values):
    return [encode(values[a:b], pb.DTYPE_FLOAT32, a) for a, b in ranges(len(values), chunk_values)]


def gaps_around(tensor):
    return (torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()) == GAP).sum()


@given(models, chunk_sizes)
def test_reading_gives_the_tensors_in_row_major_order_each_padded_with_zeros(tensors, chunk_values):
    vector, expected = TensorVector(tensors), laid_end_to_end(tensors)

    assert len(vector) == len(expected)
    for start, stop in ranges(len(vector), chunk_values):
        values = vector.read(start, stop)
        assert values.is_contiguous()
        torch.testing.assert_close(values, expected[start:stop], rtol=0, atol=0)


@given(models, chunk_sizes)
def test_writing_fills_the_tensors_and_nothing_between_their_values(tensors, chunk_values):
    doubled, gaps = [2 * tensor for tensor in tensors], [gaps_around(tensor) for tensor in tensors]

    TensorVector(tensors).write(as_chunks(laid_end_to_end(doubled), chunk_values))

    torch.testing.assert_close(tensors, doubled, rtol=0, atol=0)
    assert [gaps_around(tensor) for tensor in tensors] == gaps


@given(chunk_sizes, chunk_sizes, st.integers(0, 11))
def test_chunks_can_be_read_in_ranges_of_another_size(stored_values, read_values, exact_block):
    values, first, exact_from = counting(11 * BLOCK), 2 * BLOCK, exact_block * BLOCK
    vector = EncodedVector(first, len(values), pb.DTYPE_FLOAT16, exact_from, Budget())
    for start, stop in chunk_ranges(first, len(values), stored_values, exact_from):
        vector.put(encode(values[start:stop], pb.DTYPE_FLOAT16 if start < exact_from else pb.DTYPE_FLOAT32, start))

    for start, stop in chunk_ranges(first, len(values), read_values, exact_from):
        assert torch.equal(vector.read(start, stop), values[start:stop])


def test_a_buffer_counts_against_its_budget_while_any_chunk_of_it_lives():
    budget = Budget(6 * BLOCK)
    (chunk,) = EncodedVector(0, BLOCK, pb.DTYPE_FLOAT32, BLOCK, budget).chunks()
    with pytest.raises(OverLimit, match="--memory"):
        budget.allocate(4 * BLOCK)
    del chunk
    assert len(budget.allocate(4 * BLOCK)) == 4 * BLOCK


def test_contiguous_float32_is_read_without_a_copy():
    tensor = counting(4 * BLOCK)
    assert TensorVector([tensor]).read(BLOCK, 3 * BLOCK).data_ptr() == tensor[BLOCK:].data_ptr()


@pytest.mark.devices("second", "cuda")
def test_encoding_on_another_thread_waits_for_the_callers_stream_and_goes_through_pinned_memory():
    tensor = torch.full([BLOCK], 1.5, device=hardware.device)
    with in_a_stream_of_its_own():
        double_late(tensor)
        vector = TensorVector([tensor])

    chunk = support.start(vector.encode, 0, BLOCK, pb.DTYPE_FLOAT16).result()

    assert decode(chunk).tolist() == [3] * BLOCK
    assert to_host(tensor).is_pinned()


def test_fp16_saturates_where_the_mean_is_beyond_it():
    tensor = torch.zeros(2, dtype=torch.float16)
    TensorVector([tensor]).write(as_chunks(laid_end_to_end([torch.tensor([1e6, -1e6])]), BLOCK))
    assert tensor.tolist() == [65504, -65504]
