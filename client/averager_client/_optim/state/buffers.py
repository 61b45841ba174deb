"""Which of a module's buffers belong to a replica: the persistent ones, except in modules with quantized weights."""

import torch
from torch.nn.parameter import is_lazy

from averager.replica.buffers import Buffers
from averager_client._optim.state.names import by_plain_name

_QUANTIZED_FROM_VALUES = 2  # a one-byte scalar is a flag, not a weight


def buffers_of(model: torch.nn.Module) -> Buffers:
    # A module may replace a buffer instead of changing it, so each is looked up again when it is needed.
    places = {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        if not _is_quantized(module)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and buffer.layout == torch.strided
    }
    places = by_plain_name(places)
    return Buffers(lambda: {name: getattr(*places[name]).detach() for name in sorted(places)})


class InitialBuffers:
    """The statistics and counters when an optimizer is made. By its first `step()` a forward pass has moved them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._versions = self._weight_versions()
        tensors = (*model.parameters(), *model.buffers())
        has_no_values = any(is_lazy(tensor) or tensor.is_meta for tensor in tensors)
        self._values = {} if has_no_values else buffers_of(model).last_step

    def values(self) -> dict[str, torch.Tensor]:
        """Nothing if weights have been loaded since, because other buffers will have come with them."""
        return self._values if self._weight_versions() == self._versions else {}

    def _weight_versions(self) -> list[int]:
        return [parameter._version for parameter in self._model.parameters() if parameter.requires_grad]


def _is_quantized(module: torch.nn.Module) -> bool:
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return any(t.element_size() == 1 and t.dtype != torch.bool and t.numel() >= _QUANTIZED_FROM_VALUES for t in own)
