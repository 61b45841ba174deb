import pytest
import torch

from averager.compression.setting import Compression, parse_compression
from averager.errors import ConfigError
from averager.v1 import tensor_pb2 as pb


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("none", Compression(pb.DTYPE_FLOAT32)),
        ("fp32", Compression(pb.DTYPE_FLOAT32)),
        (" FP16 ", Compression(pb.DTYPE_FLOAT16)),
        (torch.bfloat16, Compression(pb.DTYPE_BFLOAT16)),
        ("int8", Compression(pb.DTYPE_INT8)),
        ("powersgd:4", Compression(pb.DTYPE_FLOAT32, rank=4)),
        ("powersgd:1+fp16", Compression(pb.DTYPE_FLOAT16, rank=1)),
        ("PowerSGD: 32 + bfloat16", Compression(pb.DTYPE_BFLOAT16, rank=32)),
    ],
)
def test_settings_are_read_as_people_type_them(setting, expected):
    assert parse_compression(setting) == expected


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("bf_16", "Did you mean 'bf16'"),
        ("fp-16", "Did you mean 'fp16'"),
        ("uint8", "Did you mean 'int8'"),
        ("powersgd", "Did you mean 'powersgd:4'"),
        ("powersgd:-1", "Did you mean 'powersgd:4'"),
        ("powersgd:4+bf_16", "Did you mean 'bf16'"),
        ("powersgd:4+int8", "Unknown codec 'int8' for PowerSGD"),
        ("powersgd:4+", "Unknown codec '' for PowerSGD"),
        ("powersgd:0", "at least 1"),
        ("", "Expected fp32, fp16"),
        (True, "Expected fp32, fp16"),
    ],
)
def test_a_mistake_is_refused_with_advice(setting, advice):
    with pytest.raises(ConfigError, match=advice):
        parse_compression(setting)
