"""The part of a replica that no gradient trains, and how a step merges it.

- Floating-point vectors and scalars are *statistics*. Every step averages them in float32, without codec or momentum.
- Integer scalars are *counters*. Every step sets them to those in the step's metadata.
- The rest are *tables*. Most are constant, so a step averages only those that a trainer has changed.
- *Frozen* tensors are tables that every trainer loads for itself. Not even a snapshot holds one until it has changed.

A buffer with at most one value is a placeholder, which may take any shape. Each method waits for a device at most
once, however many buffers there are.
"""

import logging
import zlib
from collections.abc import Collection, Container, Mapping
from typing import Protocol, Self

import torch

from averager.compression.compressors.base import Named, shapes_of
from averager.errors import ConfigError, MismatchError
from averager.replica.comparing import differs, excerpt, has_moved, names_where, on_host

logger = logging.getLogger("averager")

# A round carries only finite values, so this stands for infinity. Any weighted share of it is above the threshold.
_INFINITY, _INFINITY_THRESHOLD = 2.0**120, 2.0**80
_LARGEST_INTEGER_COPY = 2**16  # values. A larger table of integers is likely to be packed weights.


class Slots(Protocol):
    """Where the live tensors are."""

    frozen: set[str]

    def read(self) -> dict[str, torch.Tensor]:
        """Sorted by name."""

    def reshape(self, name: str, like: torch.Tensor) -> None:
        """Gives a placeholder its shape, or makes a buffer that is not there yet. The values are undefined."""


class Buffers:
    def __init__(self, slots: Slots) -> None:
        self._slots, self.current = slots, slots.read
        self.last_step: dict[str, torch.Tensor] = {}
        self._excerpts: dict[str, torch.Tensor] = {}  # in place of a copy, of tables that may be very large
        self._maybe_changed: set[str] = set()  # their values at the start are not known
        self._caches: set[str] = set()
        for name, buffer in self.current().items():
            self._remember(name, buffer)

    @property
    def as_of_last_step(self) -> dict[str, torch.Tensor]:
        uncopied = {name: b for name, b in self.current().items() if name in self._excerpts}
        shared = {name: b for name, b in uncopied.items() if name not in self._slots.frozen} | self.last_step
        return dict(sorted(shared.items()))

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """As of the last step."""
        return {name: buffer.shape for name, buffer in self.last_step.items() if name not in self._slots.frozen}

    def statistics_among(self, buffers: Named) -> dict[str, torch.Tensor]:
        return {name: buffer for name, buffer in buffers.items() if self._is_statistic(name, buffer)}

    def counters(self) -> dict[str, int]:
        counters = {name: buffer for name, buffer in self.current().items() if self._is_counter(name, buffer)}
        return on_host(counters)

    def changes(self) -> dict[str, torch.Tensor]:
        """The live tensors that this trainer's own batches have changed since the last step."""
        current, verdicts = self.current(), {}
        for name, buffer in current.items():
            if name in self._excerpts:
                verdicts[name] = has_moved(buffer, self._excerpts[name])
            elif not self._is_cache(name, buffer):
                verdicts[name] = differs(buffer, self.last_step.get(name))
        return {name: current[name] for name in names_where(verdicts)}

    def table_ids(self, names: Container[str]) -> set[int]:
        """Of the tables among these. A step lists its tables by these short ids."""
        return {_id_of(name) for name, b in self.current().items() if name in names and self._is_table(name, b)}

    def to_average(self, table_ids: Collection[int]) -> dict[str, torch.Tensor]:
        """Finite float32 copies of the statistics, and then of these tables."""
        current, wanted = self.current(), set(table_ids)
        tables = [name for name, buffer in current.items() if _id_of(name) in wanted and self._is_table(name, buffer)]
        for name in tables:
            if current[name].is_complex():
                raise ConfigError(f"Buffer {name!r} changes during training, and only real ones can be averaged.")
        return {name: self._finite_copy(name, current[name]) for name in (*self.statistics_among(current), *tables)}

    def require_integers_agree(self, means: Named, unchanged: Container[str]) -> None:
        """A mean of counts or indices is not what one machine would hold. A quantizer's offset is a statistic."""
        integers = {name: b for name, b in self.current().items() if name in means and not b.is_floating_point()}
        exact = [name for name in integers if name not in unchanged and not name.endswith("zero_point")]
        for name in names_where(
            {name: differs(integers[name], self._from_mean(name, means[name], integers[name])) for name in exact}
        ):
            raise ConfigError(
                f"Buffer {name!r} holds integers that each trainer changes in its own way, so there is no way to merge "
                "them. Make it floating-point to have it averaged, or register it with persistent=False."
            )

    def apply(self, means: Named, unchanged: Container[str], counters: Mapping[str, int]) -> None:
        current = self.current()
        for name, mean in means.items():
            if name not in unchanged:
                self.last_step[name] = self._from_mean(name, mean, current[name])
                self._excerpts.pop(name, None)
        for name, count in counters.items():
            if name in current and self._is_counter(name, current[name]):
                self.last_step[name] = torch.full_like(current[name], count)
        self.roll_back()

    def settle(self) -> None:
        """Makes the present values the last step's."""
        self._maybe_changed.clear()
        for name, buffer in self.current().items():
            if name in self.last_step and not self._is_cache(name, buffer):
                self.last_step[name] = buffer.clone()

    def roll_back(self) -> None:
        """Forgets what this trainer's own batches have done since the last step."""
        self.write(self.last_step)

    def count_from(self, earlier: Self, *, may_have_loaded: bool) -> None:
        """Counts every change since `earlier` as this trainer's own work, unless other values may have been loaded."""
        known = {name: earlier.last_step[name] for name in self.last_step if name in earlier.last_step}
        if may_have_loaded:
            moved = names_where({name: differs(self.last_step[name], old) for name, old in known.items()})
            known = {name: known[name] for name in known.keys() - moved}
        else:
            self._excerpts.update({name: old for name, old in earlier._excerpts.items() if name in self._excerpts})
        self._maybe_changed = self.last_step.keys() - known.keys()
        self.last_step.update({name: old.to(self.last_step[name]) for name, old in known.items()})

    def own_work(self) -> dict[str, torch.Tensor]:
        """Copies of all that this trainer's own batches have changed, or may have."""
        current = self.current()
        return {name: current[name].clone() for name in sorted(self._maybe_changed.union(self.changes()))}

    def check(self, values: Named) -> None:
        shapes = shapes_of(values)
        for name, buffer in self.statistics_among(self.current()).items():
            if name in values and not _fits(buffer, values[name]):
                here, there = tuple(buffer.shape), shapes[name]
                raise MismatchError(
                    f"The state is for another model: buffer {name!r} has shape {here} here, and {there} there."
                )

    def restore(self, values: Named) -> None:
        self.write(values)
        current = self.current()
        self.last_step = {name: old for name, old in self.last_step.items() if name in current}
        for name in values.keys() & current.keys():
            self._remember(name, current[name], is_shared=True)
        self._maybe_changed.clear()

    def write(self, values: Named) -> None:
        current = self.current()
        for name, value in values.items():
            if name not in current or (current[name].shape != value.shape and _fits(current[name], value)):
                self._slots.reshape(name, value)
                current.pop(name, None)
        reshaped, current = values.keys() - current.keys(), self.current()
        fitting = [name for name, value in values.items() if name in current and current[name].shape == value.shape]
        # Constants are left alone: one may be an expanded view, or float32 where a bf16 donor has rounded it.
        verdicts = {
            name: name in reshaped or differs(current[name].to(values[name].dtype), values[name]) for name in fitting
        }
        with torch.inference_mode():  # the one mode in which any tensor can be written
            for name in names_where(verdicts):
                current[name].copy_(values[name])

    def _remember(self, name: str, buffer: torch.Tensor, *, is_shared: bool = False) -> None:
        if _is_packed(buffer) or (name in self._slots.frozen and not is_shared):
            self._excerpts[name] = excerpt(buffer).clone()
            self.last_step.pop(name, None)
        else:
            self.last_step[name] = buffer.clone()
            self._excerpts.pop(name, None)

    def _is_statistic(self, name: str, buffer: torch.Tensor) -> bool:
        return buffer.is_floating_point() and buffer.dim() <= 1 and name not in self._slots.frozen

    def _is_counter(self, name: str, buffer: torch.Tensor) -> bool:
        is_integer = not (buffer.is_floating_point() or buffer.is_complex())
        return is_integer and buffer.dim() == 0 and name not in self._slots.frozen

    def _is_table(self, name: str, buffer: torch.Tensor) -> bool:
        return not (self._is_statistic(name, buffer) or self._is_counter(name, buffer))

    def _is_cache(self, name: str, buffer: torch.Tensor) -> bool:
        """A table that is rebuilt to fit each trainer's inputs, as a position encoding may be, stays its own."""
        if name not in self._caches and name in self.last_step and not _fits(buffer, self.last_step[name]):
            if self._is_statistic(name, buffer):
                raise ConfigError(
                    f"Buffer {name!r} has changed shape. If it is a cache, register it with persistent=False."
                )
            self._caches.add(name)
            logger.warning("Buffer %r has changed shape, so it is taken for a cache, and is not averaged.", name)
        return name in self._caches

    def _finite_copy(self, name: str, buffer: torch.Tensor) -> torch.Tensor:
        """A batch that a `GradScaler` skipped may have poisoned some values, and the last step's stand in for those."""
        if not buffer.is_floating_point():
            return (buffer.long() - self._integer_base(name, buffer)).float()
        if (old := self._comparable(name, buffer)) is not None:
            buffer = buffer.where(buffer.isfinite(), old)
        return buffer.float().nan_to_num(0.0, _INFINITY, -_INFINITY)

    def _from_mean(self, name: str, mean: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
        if not buffer.is_floating_point():
            return (mean.round().long() + self._integer_base(name, buffer)).to(buffer)
        is_infinite, old = mean.abs() > _INFINITY_THRESHOLD, self._comparable(name, buffer)
        if old is not None:
            is_infinite &= old.isinf()
        return torch.where(is_infinite, mean * torch.inf, mean).to(buffer)

    def _integer_base(self, name: str, buffer: torch.Tensor) -> torch.Tensor | int:
        """Integers travel as their change, since float32 would round a large count."""
        old = None if _is_packed(buffer) else self._comparable(name, buffer)
        return 0 if old is None else old.long()

    def _comparable(self, name: str, buffer: torch.Tensor) -> torch.Tensor | None:
        old = self.last_step.get(name)
        return old.to(buffer) if old is not None and old.shape == buffer.shape else None


def _is_packed(buffer: torch.Tensor) -> bool:
    return not buffer.is_floating_point() and buffer.numel() > _LARGEST_INTEGER_COPY


def _id_of(name: str) -> int:
    return zlib.crc32(name.encode(errors="backslashreplace"))


def _fits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape or min(one.numel(), other.numel()) <= 1
