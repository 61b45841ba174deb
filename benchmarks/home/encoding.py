"""The CPU time that a codec takes to encode, against fp16 in the same run."""

import statistics
import time

import torch
from rich import box
from rich.table import Table

from averager.compression.chunks import encode
from averager.compression.setting import parse_compression
from averager.wire.vector import LARGEST_CHUNK

_CHUNKS = 96  # 25M values
_TURNS = 7


def measure() -> Table:
    values, seconds = torch.randn(_CHUNKS, LARGEST_CHUNK), {name: list[float]() for name in ("fp16", "int4", "topk:3%")}
    for _ in range(_TURNS):
        for name, turns in seconds.items():
            dtype, started_at = parse_compression(name).wire_dtype, time.process_time()
            for chunk in values:
                encode(chunk, dtype)
            turns.append(time.process_time() - started_at)
    table = Table("codec", "ms for 25M values", "against fp16", box=box.MARKDOWN)
    for name, turns in seconds.items():
        median = statistics.median(turns)
        table.add_row(name, f"{1000 * median:.0f}", f"{median / statistics.median(seconds['fp16']):.2f}")
    return table
