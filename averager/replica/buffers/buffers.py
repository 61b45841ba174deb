"""How a step merges the trainers' buffers.

- Every step averages the statistics, and sets the counters to those in its metadata.
- Most tables are constant, so a step carries only those that some trainer has changed. Each becomes the mean over
  the trainers that changed it.
- What the optimizer's own step does to a buffer is kept, and must come out the same on every replica.

The number of waits for a device does not depend on the number of buffers.
"""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from averager.compression.compressors.base import Named, shapes_of
from averager.errors import ConfigError, MismatchError
from averager.replica.buffers.baseline import Baseline
from averager.replica.buffers.comparing import differs, excerpt, moved_from, names_where, on_host
from averager.replica.buffers.slots import Slots, fit, short_id
from averager.replica.buffers.values import carried_over, from_wire, to_wire

# After the tables comes a vector with a 1 for each that this trainer has changed, and 0 for the rest. Its mean is the
# share of the samples that is behind each table's mean.
_CHANGERS = "(changed)"


class BufferContribution(NamedTuple):
    exact: dict[str, torch.Tensor]
    counters: dict[str, int]
    changed: set[str]
    table_ids: set[int]


class Buffers:
    def __init__(self, slots: Slots) -> None:
        self._slots, self.current = slots, slots.read
        self.baseline = Baseline(slots)
        # By the optimizer or its hooks, in the last step. None if this replica did not take that step.
        self.changed_by_step: list[str] | None = None
        self._unknown_at_start: set[str] = set()
        # Zeros in the shape that a buffer had before it was rolled back to a placeholder, by name and present shape.
        self._once_sized: dict[tuple[str, torch.Size], torch.Tensor] = {}

    @property
    def as_of_last_step(self) -> dict[str, torch.Tensor]:
        """Without the frozen tensors that have never changed."""
        uncopied = self.baseline.excerpts.keys() - self._slots.frozen
        shared = {name: buffer for name, buffer in self.current().items() if name in uncopied} | self.baseline.copies
        return dict(sorted(shared.items()))

    @property
    def frozen_and_learned(self) -> list[str]:
        return sorted(self._slots.frozen & self.baseline.copies.keys())

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """As of the last step."""
        return {name: copy.shape for name, copy in self.baseline.copies.items() if name not in self._slots.frozen}

    def live(self, *, with_constants: bool) -> dict[str, torch.Tensor]:
        """Those that some step has changed or might. With the constants, all that a snapshot holds."""
        slots, learned = self._slots, self.baseline.learned
        return {
            name: buffer
            for name, buffer in self.current().items()
            if name in learned or (name not in slots.frozen if with_constants else not slots.is_table(name, buffer))
        }

    def statistics(self, among: Named | None = None) -> dict[str, torch.Tensor]:
        """By default this replica's, in the shapes that they travel in."""
        buffers = self._sized(self.current()) if among is None else among
        return {name: buffer for name, buffer in buffers.items() if self._slots.is_statistic(name, buffer)}

    def contribute(self, expected_tables: set[int], *, is_median: bool) -> BufferContribution:
        """A median cannot leave out the trainers that have not changed a table, so there all of them vote."""
        live = self.current()
        changed = self.baseline.changed(live)
        ids = expected_tables | {short_id(name) for name in changed if self._slots.is_table(name, live[name])}
        counters = on_host({name: b.reshape(()) for name, b in live.items() if self._slots.is_counter(name, b)})
        exact = self._exact(live, ids, live if is_median else changed | self._unknown_at_start)
        return BufferContribution(exact, {name: int(count) for name, count in counters.items()}, changed, ids)

    def room_for_means(self, table_ids: Collection[int]) -> dict[str, torch.Tensor]:
        return self._exact(self.current(), set(table_ids), changed=())

    def require_integers_agree(self, means: Named, changed: Container[str]) -> None:
        """A mean of counts or indices is not what one machine would hold. A quantizer's offset is a statistic."""
        live = self.current() if _CHANGERS in means else {}
        integers = [name for name, b in live.items() if name in means and name in changed and not b.is_floating_point()]
        merged = self._merge(live, means, [name for name in integers if not name.endswith("zero_point")])
        for name in names_where({name: differs(live[name], value) for name, value in merged.items()}):
            raise ConfigError(
                f"Buffer {name!r} holds integers that each trainer changes in its own way, so they cannot be merged. "
                "Make it floating-point if a mean will do, or register it with persistent=False."
            )

    def apply(self, means: Named, unchanged: Container[str], counters: Mapping[str, int]) -> None:
        live, baseline = self.current(), self.baseline
        baseline.learn(self._merge(live, means, [name for name in means if name in live and name not in unchanged]))
        own = {name: b for name, b in live.items() if name in counters and self._slots.is_counter(name, b)}
        baseline.copies |= {name: torch.full_like(buffer, counters[name]) for name, buffer in own.items()}
        self.write({name: baseline.copies[name] for name in (*means, *own) if name in baseline.copies})
        self._unknown_at_start, self.changed_by_step = set(), []

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """What the block does to any buffer becomes part of the step."""
        before = {name: excerpt(b).clone() for name, b in self.current().items() if name in self.baseline.excerpts}
        yield
        live = self.current()
        changed = self.baseline.changed_copies(live) + moved_from(before, live, beyond_rounding=False)
        self.baseline.learn({name: live[name] for name in changed})
        self.changed_by_step = changed

    @contextmanager
    def carrying_over(self, sent: Named) -> Iterator[None]:
        """For a step that holds the buffers as they were `sent`. What has happened to them since goes on top of it."""
        own, before = {*self.own_work(), *sent}, self.baseline.copies | dict(sent)
        now = {name: buffer.clone() for name, buffer in self.current().items() if name in own and name in before}
        self.write(before)
        yield
        agreed = self.current()
        self.write({name: carried_over(before[name], values, agreed[name]) for name, values in now.items()})

    def roll_back(self) -> None:
        """Forgets what this trainer's own batches have done since the last step."""
        self.write(self.baseline.copies)

    def roll_back_poisoned(self, sent: Named) -> None:
        """To what a step in flight holds, or else the last. The script may have made other changes on purpose."""
        live, copies = self.current(), self.baseline.copies | dict(sent)
        floats = [name for name in self.baseline.changed_copies(live) if live[name].is_floating_point()]
        poisoned = names_where({name: ~live[name].isfinite().all() for name in floats})
        counters = [name for name, buffer in live.items() if self._slots.is_counter(name, buffer)]
        self.write({name: copies[name] for name in (*poisoned, *counters) if name in copies})

    def start_from(self, earlier: Baseline, *, may_have_loaded: bool) -> None:
        """Counts every change since `earlier` as this trainer's own work, unless other values may have been loaded."""
        self._unknown_at_start = self.baseline.go_back_to(earlier, may_have_loaded=may_have_loaded)

    def own_work(self) -> dict[str, torch.Tensor]:
        """The live tensors that this trainer's own batches have changed, or may have."""
        live = self.current()
        own = self._unknown_at_start | self.baseline.changed(live)
        return {name: buffer for name, buffer in live.items() if name in own}

    def check(self, values: Named, learned: Sequence[str]) -> None:
        """A constant table may differ, or be missing, since every trainer builds its own."""
        live, shapes, lead = self.current(), shapes_of(values), "The state is for another model: buffer"
        for name in sorted(set(learned) - self._slots.names()):
            raise MismatchError(f"{lead} {name!r} is missing here.")
        for name in sorted({*learned, *self.statistics(live)} & live.keys() & values.keys()):
            if not fit(live[name], values[name]):
                raise MismatchError(
                    f"{lead} {name!r} has shape {tuple(live[name].shape)} here, and {shapes[name]} there."
                )

    def restore(self, values: Named, learned: Sequence[str]) -> None:
        self.write(values)
        live, self.baseline.learned = self.current(), set(learned)
        for name in values.keys() & live.keys():
            self.baseline.record(name, live[name])
        self._unknown_at_start, self.changed_by_step = set(), None

    def write(self, values: Named) -> None:
        live = self.current()
        resized = {n: v for n, v in values.items() if n not in live or (live[n].shape != v.shape and fit(live[n], v))}
        if resized:
            shrunk = [name for name, value in resized.items() if name in live and value.numel() < live[name].numel()]
            self._once_sized |= {(name, values[name].shape): torch.zeros_like(live[name]) for name in shrunk}
            self._slots.reshape(resized)
            live = self.current()
        # Equal values are left alone: a constant may be an expanded view, or float32 where a bf16 donor rounded it.
        fitting = {name: value for name, value in values.items() if name in live and live[name].shape == value.shape}
        verdicts = {n: n in resized or differs(live[n].to(value.dtype), value) for n, value in fitting.items()}
        with torch.inference_mode():  # the one mode in which any tensor can be written
            for name in names_where(verdicts):
                live[name].copy_(values[name])

    def _merge(self, live: Named, means: Named, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """Their new values. A table that only trainers without weight have changed has none."""
        buffers, shares = self._sized(live), dict.fromkeys(names, 1.0)
        if names and _CHANGERS in means:
            tables = [name for name in means if name in buffers and self._slots.is_table(name, buffers[name])]
            shares.update(zip(tables, means[_CHANGERS].tolist(), strict=True))
        return {
            name: from_wire(means[name] / shares[name], self.baseline.old(name, buffers[name]), buffers[name].dtype)
            for name in names
            if shares[name] > 0
        }

    def _sized(self, live: Named) -> dict[str, torch.Tensor]:
        """A trainer whose first batch was dropped must still offer the shapes that the others' batches have made."""
        return {name: self._once_sized.get((name, buffer.shape), buffer) for name, buffer in live.items()}

    def _exact(self, live: Named, table_ids: Container[int], changed: Container[str]) -> dict[str, torch.Tensor]:
        buffers, old = self._sized(live), self.baseline.old
        exact = {name: to_wire(buffer, old(name, buffer)) for name, buffer in self.statistics(buffers).items()}
        tables = {n: b for n, b in buffers.items() if short_id(n) in table_ids and self._slots.is_table(n, b)}
        for name, table in tables.items():
            if table.is_complex():
                raise ConfigError(f"Buffer {name!r} changes during training, and only real ones can be averaged.")
            exact[name] = to_wire(table, old(name, table)) if name in changed else torch.zeros_like(table).float()
        if tables:
            exact[_CHANGERS] = torch.tensor([name in changed for name in tables], dtype=torch.float32, device="cpu")
        return exact
