import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from averager.compression.chunks import Encoded, decode, encode
from averager.compression.codecs.base import LARGEST_VALUE
from averager.errors import ProtocolError
from averager.transport.frames import pack
from averager.v1 import tensor_pb2 as pb
from averager.wire.vector import BLOCK
from tests.support import noise

FP32, FP16, BF16, INT8 = pb.DTYPE_FLOAT32, pb.DTYPE_FLOAT16, pb.DTYPE_BFLOAT16, pb.DTYPE_INT8
TINY = torch.finfo(torch.float32).tiny

# Half a step of each format: as a fraction of the value itself, and of the largest value in its block.
ROUNDING = {FP32: (0, 0), FP16: (2**-11, 2**-39), BF16: (2**-8, 0), INT8: (2**-22, 1 / 254 + 2**-22)}

every_codec = pytest.mark.parametrize("codec", ROUNDING, ids=pb.Dtype.Name)
blocks = arrays(
    np.float32,
    st.sampled_from([BLOCK, 3 * BLOCK]),
    elements=st.floats(-LARGEST_VALUE, LARGEST_VALUE, width=32),
).map(torch.from_numpy)


@every_codec
@settings(max_examples=60)
@given(values=blocks)
def test_any_finite_values_come_back_within_the_formats_rounding(codec, values):
    of_value, of_peak = ROUNDING[codec]
    exact = values.double().view(-1, BLOCK)
    allowed = of_value * exact.abs() + of_peak * exact.abs().amax(dim=1, keepdim=True) + TINY * (codec != FP32)

    decoded = decode(encode(values, codec))

    assert decoded.dtype == torch.float32
    assert ((decoded.view(-1, BLOCK) - exact).abs() <= allowed).all()


@every_codec
def test_encoding_leaves_its_input_alone(codec):
    encode(values := noise(BLOCK), codec)
    assert torch.equal(values, noise(BLOCK))


@every_codec
@given(blocks=st.integers(1, 7))
def test_the_start_of_a_chunk_equals_the_same_blocks_encoded_alone(codec, blocks):
    values, offset, stop = noise(6 * BLOCK), 5 * BLOCK, blocks * BLOCK
    assert encode(values, codec, offset).cut(offset, offset + stop) == encode(values[:stop], codec, offset)


@every_codec
def test_a_chunk_survives_the_wire_and_states_its_dtype(codec):
    chunk = encode(noise(2 * BLOCK), codec, offset=BLOCK)

    message = pb.Chunk.FromString(pack(pb.Chunk(), chunk))

    assert message.dtype == codec
    assert Encoded.checked(message.offset, message.dtype, message.values, message.scales) == chunk
    assert (chunk.offset, chunk.stop) == (BLOCK, 3 * BLOCK)


@every_codec
def test_decoded_values_do_not_alias_the_chunk(codec):
    chunk = encode(torch.ones(BLOCK), codec)
    decode(chunk).zero_()
    torch.testing.assert_close(decode(chunk), torch.ones(BLOCK))


@every_codec
def test_zeros_stay_zeros(codec):
    assert not decode(encode(torch.zeros(BLOCK), codec)).any()


@pytest.mark.parametrize("codec", [FP16, INT8], ids=pb.Dtype.Name)
def test_each_block_has_its_own_scale(codec):
    values = torch.tensor([1e30, 1e-30, 1e5, 1e-8]).repeat_interleave(BLOCK)
    torch.testing.assert_close(decode(encode(values, codec)), values, rtol=2**-11, atol=0)


@pytest.mark.parametrize(
    ("codec", "one", "scale"),
    [
        (FP32, struct.pack("<f", 1), b""),
        (BF16, b"\x80\x3f", b""),
        (FP16, struct.pack("<e", 2**14), struct.pack("<f", 2**-14)),
        (INT8, b"\x7f", struct.pack("<f", 1 / 127)),
    ],
    ids=["fp32", "bf16", "fp16", "int8"],
)
def test_the_wire_format_is_the_one_that_the_protocol_states(codec, one, scale):
    chunk = encode(torch.ones(BLOCK), codec)
    assert (chunk.values, chunk.scales, chunk.size_bytes) == (one * BLOCK, scale, len(one) * BLOCK + len(scale))


@pytest.mark.parametrize("dtype", [pb.DTYPE_UNSPECIFIED, pb.DTYPE_FLOAT64, 99])
def test_no_dtype_is_guessed(dtype):
    with pytest.raises(ProtocolError, match="no wire dtype"):
        Encoded.checked(0, dtype, bytes(8 * BLOCK), b"")


@pytest.mark.parametrize(
    ("codec", "value_bytes", "scale_bytes"),
    [(FP32, 0, 0), (FP32, 4 * BLOCK - 4, 0), (BF16, 2 * BLOCK, 4), (FP16, 2 * BLOCK, 0), (INT8, 2 * BLOCK, 4)],
)
def test_a_chunk_that_is_not_whole_blocks_is_refused(codec, value_bytes, scale_bytes):
    with pytest.raises(ProtocolError, match="whole tiles"):
        Encoded.checked(0, codec, bytes(value_bytes), bytes(scale_bytes))
