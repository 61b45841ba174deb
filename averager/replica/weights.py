"""The parameters that train, with float32 master weights for those that are narrower."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from averager.compression.compressors.base import Named


def laid_out_like(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Fused optimizers walk through memory, and silently pair the wrong values where strides differ."""
    if tensor.is_sparse or tensor.shape != parameter.shape or tensor.stride() == parameter.stride():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)


class Weights:
    def __init__(self, parameters: dict[str, torch.nn.Parameter]) -> None:
        self.parameters = parameters
        self._masters = {name: p.detach().float() for name, p in parameters.items() if p.element_size() < 4}

    @property
    def values(self) -> dict[str, torch.Tensor]:
        """The weights at full precision. After changing them, call `write_back`."""
        return {name: self._masters.get(name, parameter.detach()) for name, parameter in self.parameters.items()}

    @property
    def device(self) -> torch.device:
        """The first weight's."""
        return next(iter(self.parameters.values())).device

    def write_back(self) -> None:
        for name, master in self._masters.items():
            self.parameters[name].detach().copy_(master)

    def assign(self, values: Named) -> None:
        for name, weight in self.values.items():
            weight.copy_(values[name])
        self.write_back()

    def detach(self) -> None:
        """Keeps every weight apart from its parameter, which may then hold other values until `attach`."""
        self._masters = {name: p.detach().clone() for name, p in self.parameters.items()} | self._masters

    def attach(self) -> None:
        self.write_back()
        self._masters = {name: m for name, m in self._masters.items() if self.parameters[name].element_size() < 4}

    def adopt_edits(self) -> None:
        """What the user has done to a narrow parameter, such as clamping it, must not be lost with the next step."""
        for name, master in self._masters.items():
            parameter = self.parameters[name].detach()  # its version would not show an edit through `.data`
            torch.where(master.to(parameter.dtype) == parameter, master, parameter, out=master)

    @contextmanager
    def at_full_precision(self, gradients: Mapping[str, torch.Tensor | None]) -> Iterator[None]:
        """Swaps the master weights and these gradients into the parameters, for the inner optimizer to work on.

        Outside the block `param_groups` holds the model's own parameters, where scalers and clipping look.
        """
        before = {name: (parameter.data, parameter.grad) for name, parameter in self.parameters.items()}
        values = self.values
        try:
            for name, parameter in self.parameters.items():
                parameter.grad, parameter.data = None, values[name]
                if (gradient := gradients.get(name)) is not None:
                    parameter.grad = laid_out_like(parameter, gradient.to(parameter.dtype))
            yield
            for name, parameter in self.parameters.items():
                if parameter.data_ptr() != values[name].data_ptr():  # the optimizer has assigned to `.data`
                    values[name].copy_(parameter.data)
        finally:
            for name, parameter in self.parameters.items():
                parameter.grad = None
                parameter.data, parameter.grad = before[name]
            self.write_back()


def float32_zeros(tensors: Named) -> dict[str, torch.Tensor]:
    return {name: torch.zeros(t.shape, dtype=torch.float32, device=t.device) for name, t in tensors.items()}
