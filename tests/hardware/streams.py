"""Provokes races between streams."""

import contextlib

import torch

from tests import hardware


@contextlib.contextmanager
def in_a_stream_of_its_own():
    backend = getattr(torch, hardware.device)
    backend.synchronize()
    with backend.stream(backend.Stream(hardware.device)):
        yield


def double_late(*tensors):
    """In the current stream. A GPU must be kept busy first, or no race would show."""
    if hardware.device == "cuda":
        torch.cuda._sleep(10**8)
    for tensor in tensors:
        tensor.detach().mul_(2)
