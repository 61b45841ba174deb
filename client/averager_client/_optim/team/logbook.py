"""What one process has logged for its next batch. Values stay on their device until that batch is checked."""

import logging
import math
from collections.abc import Container, Mapping
from typing import Any

import torch

from averager import limits
from averager.compression.devices import towards_host
from averager.errors import ConfigError
from averager.text import is_plain, quoted
from averager.wire.metrics import is_usable_name
from averager_client._ranks.shards import local_part

logger = logging.getLogger("averager")

Value = float | torch.Tensor


class Logbook:
    def __init__(self) -> None:
        self._sums: dict[str, Value] = {}
        self._counts: dict[str, Value] = {}  # of the finite values
        self._names: set[str] = set()  # all that it has ever taken
        self._has_warned = False

    def add(self, values: Mapping[str, object]) -> None:
        for name, value in {name: _parse(name, value) for name, value in values.items()}.items():
            if self._admits(name) and (isinstance(value, torch.Tensor) or math.isfinite(value)):
                finite, count = _finite_part(value)
                self._sums[name] = self._sums.get(name, 0.0) + finite
                self._counts[name] = self._counts.get(name, 0.0) + count

    def means(self, awaited: Container[torch.device]) -> dict[str, Value]:
        """Those on an awaited device set off for the host, and may be read once the caller has waited for it."""
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        return {
            name: towards_host(mean) if isinstance(mean, torch.Tensor) and mean.device in awaited else mean
            for name, mean in means.items()
        }

    def clear(self) -> None:
        self._sums.clear()
        self._counts.clear()

    def _admits(self, name: str) -> bool:
        if is_usable_name(name) and is_plain(name) and len(self._names) < limits.METRICS:
            self._names.add(name)
        if name not in self._names and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The metric %s is not logged. A run takes %d names, each of up to %d printable characters.",
                quoted(name[: 2 * limits.METRIC_NAME_CHARACTERS]),
                limits.METRICS,
                limits.METRIC_NAME_CHARACTERS,
            )
        return name in self._names


def _finite_part(value: Value) -> tuple[Value, Value]:
    """Itself and 1, or else two zeros. To look at a tensor would be to wait for its device."""
    return (value.nan_to_num(0, 0, 0), value.isfinite().float()) if isinstance(value, torch.Tensor) else (value, 1.0)


def _parse(name: str, value: Any) -> Value:
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex():
            return local_part(value.detach()).reshape(()).float()
        found = f"a {value.dtype} tensor of shape {list(value.shape)}"
    elif hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0:
        return float(value)
    else:
        found = type(value).__name__
    raise ConfigError(f"log() takes a number or a tensor of one value for {quoted(name)}, found {found}.")
