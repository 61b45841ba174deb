"""Copies between tensors that may together be as large as a model, and may lie on different devices.

Values cross in batches of a bounded size, through pinned memory and on a side stream. While the host works on one
batch, the device copies the next. The host waits once for each batch, however many tensors are in it.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from averager.compression.devices import HOST, WITH_STREAMS, Fence, current_stream

Pair = tuple[torch.Tensor, torch.Tensor]

_PIECE_ON_CPU = 2**18  # values, which fit in its cache
_PIECE_ON_DEVICE = 2**22
_BATCH_BYTES = 2**25


def side_by_side(own: Mapping[str, torch.Tensor], others: Mapping[str, torch.Tensor]) -> Iterator[Pair]:
    """For each piece of the `others`: a view of the same piece in `own`, and the other's values on that device."""
    crossing, plain = _split(own, others)
    for piece, other in plain:
        yield piece, other.to(piece.device)
    fence, in_flight = Fence(others.values()), deque[tuple[Any, list[Pair]]]()
    for batch in crossing:
        with fence.passed():
            copies = [(piece, _pinned_like(other).copy_(other, non_blocking=True)) for piece, other in batch]
            in_flight.append((current_stream(batch[0][1].device).record_event(), copies))
        if len(in_flight) > 1:
            yield from _once_done(*in_flight.popleft())
    while in_flight:
        yield from _once_done(*in_flight.popleft())


def copy_out(own: Mapping[str, torch.Tensor], others: Mapping[str, torch.Tensor]) -> None:
    """Writes `own` into the `others`. The caller's stream goes on once they have their values."""
    crossing, plain = _split(own, others)
    for piece, other in plain:
        other.copy_(piece)
    fence, earlier = Fence(others.values()), None
    for batch in crossing:
        device = batch[0][1].device
        with fence.passed():
            for piece, other in batch:
                other.copy_(_pinned_like(other).copy_(piece), non_blocking=True)
            done = current_stream(device).record_event()
        current_stream(device).wait_event(done)
        if earlier:
            earlier.synchronize()  # or the host could pin a whole model before the device has taken any of it
        earlier = done


def pieces(first: torch.Tensor, *alike: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Views of the same few values of each tensor at a time, whatever their strides, so that temporaries are small."""
    tensors = first, *alike
    limit = _PIECE_ON_CPU if all(tensor.is_cpu for tensor in tensors) else _PIECE_ON_DEVICE
    if first.numel() <= limit:
        yield tensors
    elif len(first) == 1:
        yield from pieces(*(tensor[0] for tensor in tensors))
    else:
        rows = max(limit // math.prod(first.shape[1:]), 1)
        for band in zip(*(torch.split(tensor, rows) for tensor in tensors), strict=True):
            yield from pieces(*band)


def _split(own: Mapping[str, torch.Tensor], others: Mapping[str, torch.Tensor]) -> tuple[list[list[Pair]], list[Pair]]:
    """The batches that go between the host and one device with streams, and all other pieces."""
    by_device: dict[torch.device, list[Pair]] = {}
    plain: list[Pair] = []
    for name, tensor in others.items():
        is_crossing = own[name].is_cpu and tensor.device.type in WITH_STREAMS
        pairs = by_device.setdefault(tensor.device, []) if is_crossing else plain
        pairs += [(piece, other) for piece, other in pieces(own[name], tensor.detach())]
    return [batch for pairs in by_device.values() for batch in _batches(pairs)], plain


def _batches(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    batch, size = list[Pair](), 0
    for pair in pairs:
        if batch and size + pair[1].nbytes > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(pair)
        size += pair[1].nbytes
    yield batch


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, so that the device need not rearrange it in a temporary."""
    return torch.empty_like(tensor, device=HOST, pin_memory=True)


def _once_done(event: Any, copies: list[Pair]) -> list[Pair]:
    event.synchronize()
    return copies
