"""The rule for a replica's buffers.

- Floating-point vectors and scalars are statistics: each step averages them, in float32, without codec or momentum.
- Integer scalars are counters: each step sets them to those in the step's metadata.
- The rest are tables, which only snapshots copy.
"""

from collections.abc import Callable, Container, Mapping

import torch


class Buffers:
    def __init__(self, read: Callable[[], dict[str, torch.Tensor]]) -> None:
        """`read` returns the live tensors."""
        self.current, current = read, read()
        self._statistics = [name for name, b in current.items() if b.is_floating_point() and b.dim() <= 1]
        self._counters = [name for name, b in current.items() if b.dim() == 0 and not b.is_floating_point()]
        self.last_step = {name: current[name].clone() for name in self._statistics + self._counters}

    @property
    def as_of_last_step(self) -> dict[str, torch.Tensor]:
        """Every buffer, tables included."""
        return self.current() | self.last_step

    def statistics(self) -> dict[str, torch.Tensor]:
        """Copies to average, all finite.

        A batch that a `GradScaler` skipped may have poisoned some values, and the last step's stand in for those.
        Any that were infinite then too are constants, which nobody's mean replaces.
        """
        current, before = self.current(), self.last_step
        finite = {name: current[name].where(current[name].isfinite(), before[name]) for name in self._statistics}
        return {name: value.float().nan_to_num(0.0, 0.0, 0.0) for name, value in finite.items()}

    def changes(self) -> dict[str, torch.Tensor]:
        """Copies of the statistics and counters that this trainer's own batches have moved since the last step."""
        current = self.current()
        return {name: current[name].clone() for name, old in self.last_step.items() if not current[name].equal(old)}

    def unchanged(self) -> set[str]:
        current = self.current()
        return {name for name in self._statistics if torch.equal(current[name], self.last_step[name])}

    def counters(self) -> dict[str, int]:
        current = self.current()
        return {name: int(current[name]) for name in self._counters}

    def apply(self, means: Mapping[str, torch.Tensor], unchanged: Container[str], counters: Mapping[str, int]) -> None:
        for name in self._statistics:
            if name not in unchanged:
                self.last_step[name].copy_(means[name])
        for name in self._counters:
            self.last_step[name].fill_(counters.get(name, self.last_step[name]))
        self.roll_back()

    def roll_back(self) -> None:
        """Forgets what this trainer's own batches have done since the last step."""
        self.write(self.last_step)

    def count_from(self, earlier: Mapping[str, torch.Tensor]) -> None:
        """Counts every change since these values as this trainer's own work."""
        for name, value in self.last_step.items():
            if name in earlier and earlier[name].shape == value.shape:
                value.copy_(earlier[name])

    def restore(self, values: Mapping[str, torch.Tensor]) -> None:
        self.write(values)
        current = self.current()
        for name, value in self.last_step.items():
            value.copy_(current[name])

    def write(self, values: Mapping[str, torch.Tensor]) -> None:
        for name, buffer in self.current().items():
            value = values.get(name)
            if value is None or value.shape != buffer.shape:  # a table may be sized for this trainer's inputs
                continue
            # A float32 table that a bf16 donor has merely rounded stays as it is.
            if not torch.equal(buffer.to(value), value):
                buffer.copy_(value)
