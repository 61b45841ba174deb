"""Getting chunks to and from a CUDA device. On any other device these are plain copies, or nothing."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch


class Fence:
    """The moment at which tensors were handed over, in the streams that were current on that thread."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._events = {d: torch.cuda.current_stream(d).record_event() for d in devices if d.type == "cuda"}

    @contextmanager
    def passed(self) -> Iterator[None]:
        """Work inside comes after that moment, on streams of its own so that it does not queue behind training."""
        with ExitStack() as stack:
            for device, event in self._events.items():
                stack.enter_context(torch.cuda.device(device))  # else leaving would open a context on the first GPU
                _side_stream(device).wait_event(event)
                stack.enter_context(torch.cuda.stream(_side_stream(device)))
            yield


def finish_work(tensors: Iterable[torch.Tensor]) -> None:
    """Waits for what this thread has queued on their devices, so that another thread's stream may follow."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Returns once the values are there, so nothing is left running that reads the caller's tensors."""
    if not tensor.is_cuda:
        return tensor.cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """In the current stream, without waiting. Torch keeps the pinned copy until the stream is past it."""
    if device == tensor.device:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
