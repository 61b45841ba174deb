"""Moving values between the host and a device, and between threads, with few waits for the device.

Any thread may use a device that has streams, once it is ordered after the caller's stream. Every other accelerator,
such as Apple's MPS, is *confined*: only the thread that trains may touch it.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

HOST = torch.device("cpu")
WITH_STREAMS = {"cuda"}


def is_confined(device: torch.device) -> bool:
    return device.type != "cpu" and device.type not in WITH_STREAMS


class Fence:
    """The moment at which tensors were handed over, in the streams that were current on that thread."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._events = {d: current_stream(d).record_event() for d in _devices_with_streams(tensors)}

    @contextmanager
    def passed(self) -> Iterator[None]:
        """Work inside comes after that moment, on streams of its own so that it does not queue behind training."""
        with ExitStack() as stack:
            for device, event in self._events.items():
                stack.enter_context(_backend(device).device(device))  # else leaving opens a context on the first GPU
                _side_stream(device).wait_event(event)
                stack.enter_context(_backend(device).stream(_side_stream(device)))
            yield


def current_stream(device: torch.device) -> Any:
    return _backend(device).current_stream(device)


def finish_work(tensors: Iterable[torch.Tensor]) -> None:
    """Waits for what this thread has queued on their devices, so that another thread's stream may follow."""
    for device in _devices_with_streams(tensors):
        current_stream(device).synchronize()


def finish_all_streams(tensors: Iterable[torch.Tensor]) -> None:
    """For a reader that does not know which stream has written the tensors."""
    for device in _devices_with_streams(tensors):
        _backend(device).synchronize(device)


def for_any_thread(tensors: Mapping[str, torch.Tensor], *, copy: bool = False) -> dict[str, torch.Tensor]:
    """Returns once they are complete. Those of a confined device are always copied, to the host."""
    on_host = moved(tensors, {name: HOST for name, tensor in tensors.items() if is_confined(tensor.device)})
    usable = {name: on_host[name] if name in on_host else t.clone() if copy else t for name, t in tensors.items()}
    finish_work(usable.values())
    return usable


def moved(tensors: Mapping[str, torch.Tensor], devices: Mapping[str, torch.device]) -> dict[str, torch.Tensor]:
    """Each tensor that `devices` names, on that device. All that go the same way cross in one copy."""
    result = {name: tensors[name] for name in devices}
    routes: dict[tuple[torch.device, torch.device, torch.dtype], list[str]] = {}
    for name, tensor in result.items():
        if tensor.device != devices[name]:
            routes.setdefault((tensor.device, devices[name], tensor.dtype), []).append(name)
    for (_, device, _), names in routes.items():
        whole = to_device(end_to_end([tensors[name] for name in names]), device)
        for name, values in zip(names, whole.split_with_sizes([tensors[name].numel() for name in names]), strict=True):
            result[name] = values.view(tensors[name].shape)
    return result


def stack_on(device: torch.device, scalars: Iterable[torch.Tensor]) -> torch.Tensor:
    """One vector of scalars that have one dtype, and lie on any devices."""
    named = {str(index): scalar for index, scalar in enumerate(scalars)}
    return end_to_end(list(moved(named, dict.fromkeys(named, device)).values()))


def end_to_end(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    # Without `out`, a CPU's bf16 autocast would refuse fp16 tensors.
    return torch.cat([tensor.reshape(-1) for tensor in tensors], out=tensors[0].new_empty(0))


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Returns once the values are there, so nothing is left running that reads the caller's tensors."""
    if tensor.device.type not in WITH_STREAMS:
        return tensor.cpu()
    return _pinned_like(tensor).copy_(tensor)


def towards_host(tensor: torch.Tensor) -> torch.Tensor:
    """It does not wait, so the result may be read only after something else has waited for the tensor's stream."""
    if tensor.device.type not in WITH_STREAMS:
        return tensor
    return _pinned_like(tensor).copy_(tensor, non_blocking=True)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From the host into a stream it does not wait. Torch keeps the pinned copy until the stream is past it."""
    if tensor.is_cpu and device.type in WITH_STREAMS:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=True)


def _devices_with_streams(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    return [device for device in {tensor.device for tensor in tensors} if device.type in WITH_STREAMS]


def _backend(device: torch.device) -> Any:
    """`torch.cuda`, or its like."""
    return getattr(torch, device.type)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return _backend(device).Stream(device)
