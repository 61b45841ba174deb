"""The rule for a model's persistent buffers.

- Floating-point vectors and scalars are statistics: each step averages them, in float32, past codec and momentum.
- Integer scalars are counters: each step sets them to the longest-standing contributor's.
- The rest are tables, which only snapshots copy.
- A module that holds quantized weights keeps all its buffers to itself.
"""

from collections.abc import Container, Mapping

import torch
from torch.nn.parameter import is_lazy

from averager_client._optim.state.weights import plain_name

_QUANTIZED_FROM_VALUES = 2  # a one-byte scalar is a flag, not a weight


class Buffers:
    def __init__(self, model: torch.nn.Module) -> None:
        # Modules may replace a buffer instead of changing it, so only its place is kept.
        self._places = {
            plain_name(f"{path}.{name}".lstrip(".")): (module, name)
            for path, module in model.named_modules()
            if not _is_quantized(module)
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set and buffer.layout == torch.strided
        }
        self._places = dict(sorted(self._places.items()))
        current = self.current
        self._statistics = [name for name, b in current.items() if b.is_floating_point() and b.dim() <= 1]
        self._counters = [name for name, b in current.items() if b.dim() == 0 and not b.is_floating_point()]
        self._agreed = {name: current[name].clone() for name in self._statistics + self._counters}

    @property
    def current(self) -> dict[str, torch.Tensor]:
        return {name: getattr(module, attribute).detach() for name, (module, attribute) in self._places.items()}

    @property
    def agreed(self) -> dict[str, torch.Tensor]:
        """As of the last step."""
        return self.current | self._agreed

    def statistics(self) -> dict[str, torch.Tensor]:
        """Copies to average, all finite.

        A batch that a `GradScaler` skipped may have poisoned some values, and the last step's stand in for those.
        Any that were infinite then too are constants, which nobody's mean replaces.
        """
        current = self.current
        sound = {name: current[name].where(current[name].isfinite(), self._agreed[name]) for name in self._statistics}
        return {name: value.float().nan_to_num(0.0, 0.0, 0.0) for name, value in sound.items()}

    def changes(self) -> dict[str, torch.Tensor]:
        """Copies of the statistics and counters that this trainer's own batches have moved since the last step."""
        current = self.current
        return {name: current[name].clone() for name, old in self._agreed.items() if not current[name].equal(old)}

    def unchanged(self) -> set[str]:
        current = self.current
        return {name for name in self._statistics if torch.equal(current[name], self._agreed[name])}

    def counters(self) -> dict[str, int]:
        current = self.current
        return {name: int(current[name]) for name in self._counters}

    def apply(self, means: Mapping[str, torch.Tensor], unchanged: Container[str], counters: Mapping[str, int]) -> None:
        for name in self._statistics:
            if name not in unchanged:
                self._agreed[name].copy_(means[name])
        for name in self._counters:
            self._agreed[name].fill_(counters.get(name, self._agreed[name]))
        self.roll_back()

    def roll_back(self) -> None:
        """Forgets what this trainer's own batches have done since the last step."""
        self.write(self._agreed)

    def count_from(self, earlier: Mapping[str, torch.Tensor]) -> None:
        """Takes all that has happened since these values for this trainer's own work."""
        for name, agreed in self._agreed.items():
            if name in earlier and earlier[name].shape == agreed.shape:
                agreed.copy_(earlier[name])

    def restore(self, values: Mapping[str, torch.Tensor]) -> None:
        self.write(values)
        current = self.current
        for name, agreed in self._agreed.items():
            agreed.copy_(current[name])

    def write(self, values: Mapping[str, torch.Tensor]) -> None:
        for name, buffer in self.current.items():
            value = values.get(name)
            if value is None or value.shape != buffer.shape:  # a table may be sized for this trainer's inputs
                continue
            # A float32 table that a bf16 donor has merely rounded stays as it is.
            if not torch.equal(buffer.to(value), value):
                buffer.copy_(value)


class Outset:
    """The statistics and counters when an optimizer is made. By its first `step()` a forward pass has moved them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._versions = self._weight_versions()
        tensors = (*model.parameters(), *model.buffers())
        is_hollow = any(is_lazy(tensor) or tensor.is_meta for tensor in tensors)
        self._values = {} if is_hollow else Buffers(model)._agreed

    def values(self) -> dict[str, torch.Tensor]:
        """Nothing if weights have been loaded since, for other buffers will have come with them."""
        return self._values if self._weight_versions() == self._versions else {}

    def _weight_versions(self) -> list[int]:
        return [parameter._version for parameter in self._model.parameters() if parameter.requires_grad]


def _is_quantized(module: torch.nn.Module) -> bool:
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return any(t.element_size() == 1 and t.dtype != torch.bool and t.numel() >= _QUANTIZED_FROM_VALUES for t in own)
