"""The parameters that train, with master weights for those that are narrower than float32, or offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from averager.compression.compressors.base import Named
from averager.replica.placement import Parameters, Placement


def laid_out_like(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Fused optimizers walk through memory, and silently pair the wrong values where strides differ."""
    if tensor.is_sparse or tensor.shape != parameter.shape or tensor.stride() == parameter.stride():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)


class Weights:
    def __init__(
        self, parameters: dict[str, torch.nn.Parameter], placement: Placement | None = None, *, has_masters: bool = True
    ) -> None:
        """Without masters the inner optimizer works on the parameters themselves, as in plain PyTorch."""
        self.parameters, self.placement, self.has_masters = parameters, placement or Placement(), has_masters
        mastered = {name: p for name, p in parameters.items() if has_masters and self.placement.needs_master(p)}
        self._masters, self._mastered = self.placement.copies(mastered), list(mastered)

    @property
    def values(self) -> dict[str, torch.Tensor]:
        """The weights as the inner optimizer has them. After changing them, call `write_back`."""
        masters = self._masters
        return {name: masters[name] if name in masters else p.detach() for name, p in self.parameters.items()}

    @property
    def device(self) -> torch.device:
        """The one on which the inner optimizer has the first weight."""
        name, parameter = next(iter(self.parameters.items()))
        return self._masters.get(name, parameter).device

    def write_back(self) -> None:
        self.placement.write(self._masters, self.parameters)

    def assign(self, values: Named) -> None:
        """All of the weights, or some."""
        masters = {name: master.copy_(values[name]) for name, master in self._masters.items() if name in values}
        self.placement.write({**values, **masters}, self.parameters)

    def detach(self) -> None:
        """Keeps every weight apart from its parameter, which may then hold other values until `attach`."""
        self._masters |= {name: p.detach().clone() for name, p in self.parameters.items() if name not in self._masters}

    def attach(self) -> None:
        self.write_back()
        self._masters = {name: self._masters[name] for name in self._mastered}

    def adopt_edits(self) -> None:
        """What the user has done to a parameter, such as clamping it, must not be lost with the next step."""
        parameters = {name: self.parameters[name] for name in self._masters}  # a version would miss edits of `.data`
        for master, shown in self.placement.side_by_side(self._masters, parameters):
            torch.where(master.to(shown.dtype) == shown, master, shown, out=master)

    @contextmanager
    def optimizing(self) -> Iterator[Parameters]:
        """Inside, the inner optimizer works on `values`. Yields the parameters that it sees, with no gradients."""
        values = self.values
        try:
            with self.placement.optimizing(values, self.parameters) as seen:
                yield seen
                for name, parameter in seen.items():
                    if parameter.data_ptr() != values[name].data_ptr():  # the optimizer has assigned to `.data`
                        values[name].copy_(parameter.data)
        finally:
            self.write_back()
