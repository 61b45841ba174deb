"""Where a replica's own tensors lie, and how values get between them and the model's parameters and gradients."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from averager.compression.compressors.base import Named
from averager.compression.crossing import Pair, copy_out, side_by_side
from averager.compression.devices import HOST

Parameters = Mapping[str, torch.nn.Parameter]


class Placement:
    """Each lies beside its parameter or, if they are offloaded, on the host."""

    def __init__(self, *, is_offloaded: bool = False) -> None:
        self.is_offloaded = is_offloaded

    def needs_master(self, parameter: torch.Tensor) -> bool:
        return parameter.element_size() < 4 or (self.is_offloaded and not parameter.is_cpu)

    def zeros(self, tensors: Named) -> dict[str, torch.Tensor]:
        """In float32."""
        return {n: torch.zeros(t.shape, dtype=torch.float32, device=self._device_for(t)) for n, t in tensors.items()}

    def copies(self, tensors: Named) -> dict[str, torch.Tensor]:
        """In float32, unless they are wider. Beside its tensor a copy has its strides, as fused optimizers need."""
        copies = {}
        for name, tensor in tensors.items():
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            like = torch.empty(tensor.shape, device="meta") if self.is_offloaded else tensor
            copies[name] = torch.empty_like(like, dtype=dtype, device=self._device_for(tensor))
        for piece, values in self.side_by_side(copies, tensors):
            piece.copy_(values)
        return copies

    def side_by_side(self, own: Named, models: Named) -> Iterator[Pair]:
        """Piece by piece: a view of one of the replica's tensors, and the model's values on the same device."""
        return side_by_side(own, models)

    def write(self, own: Named, parameters: Parameters) -> None:
        """It is called after every change of the weights, also with those that need no copy left out."""
        copy_out(own, {name: parameters[name] for name in own})

    @contextmanager
    def optimizing(self, values: Named, parameters: Parameters) -> Iterator[Parameters]:
        """Has the inner optimizer work on `values`. Yields the parameters that it sees, which have no gradients.

        Outside the block `param_groups` holds the model's own tensors, where scalers and clipping look.
        """
        before = {name: (parameter.data, parameter.grad) for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.grad, parameter.data = None, values[name]
            yield parameters
        finally:
            for name, parameter in parameters.items():
                parameter.grad = None
                parameter.data, parameter.grad = before[name]

    def _device_for(self, tensor: torch.Tensor) -> torch.device:
        return HOST if self.is_offloaded else tensor.device
