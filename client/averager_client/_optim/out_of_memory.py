"""Telling a script what to do when the optimizer's own tensors do not fit on the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from averager.errors import AveragerError

_ADVICE = "This happened inside Averager's optimizer. With offload=True it keeps its own tensors in host memory."


@contextmanager
def advising_to_offload() -> Iterator[None]:
    """The error keeps its class, which the script may catch. MPS and a peer's thread report it only in words."""
    try:
        yield
    except (RuntimeError, AveragerError) as error:
        if isinstance(error, torch.cuda.OutOfMemoryError) or "out of memory" in str(error):
            error.args = (f"{str(error).rstrip('.')}. {_ADVICE}",)
        raise
