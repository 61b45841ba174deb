"""A replica's buffers are the tensors in a module's `state_dict()` that the inner optimizer does not train."""

import torch
from torch.nn.parameter import is_lazy

from averager.compression.compressors.base import Named
from averager.replica.buffers import Buffers
from averager.replica.buffers.baseline import Baseline
from averager.replica.buffers.slots import Slots
from averager_client._optim.state.names import Place, buffer_places
from averager_client._optim.state.parameters import Parameters

_QUANTIZED_FROM_VALUES = 2  # a one-byte scalar is a flag, not a weight
_LARGEST_FROZEN_STATE = 2**24  # values. More is a base model, which may still be loaded after the optimizer is made.


class ModuleSlots(Slots):
    """A module may replace a tensor, or register a buffer late, so each is looked up again when it is needed."""

    def __init__(self, model: torch.nn.Module, frozen_parameters: Parameters) -> None:
        self._model, self._modules = model, dict(model.named_modules())
        places = {id(p): (m, own) for m in self._modules.values() for own, p in m._parameters.items()}
        self._parameters = {name: places[id(parameter)] for name, parameter in frozen_parameters.items()}
        quantized = {id(module) for module in self._modules.values() if _is_quantized(module)}
        beside_quantized = [name for name, (module, _) in self._buffers().items() if id(module) in quantized]
        self.frozen = frozenset([*frozen_parameters, *beside_quantized])

    def read(self) -> dict[str, torch.Tensor]:
        tensors = {name: module._buffers.get(own) for name, (module, own) in self._buffers().items()}
        tensors |= {name: module._parameters.get(own) for name, (module, own) in self._parameters.items()}
        return {name: t.detach() for name in sorted(tensors) if (t := tensors[name]) is not None and _has_values(t)}

    def names(self) -> set[str]:
        return {*self._buffers(), *self._parameters}

    def reshape(self, like: Named) -> None:
        places = self._buffers()
        for name in like.keys() & places.keys():
            module, own = places[name]
            old = module._buffers[own]
            if old is None:
                setattr(module, own, torch.zeros_like(like[name], device=next(self._model.parameters()).device))
            elif isinstance(old, torch.nn.UninitializedBuffer):
                old.materialize(like[name].shape)
            elif _has_values(old):
                old.data = old.new_zeros(like[name].shape)

    def _buffers(self) -> dict[str, Place]:
        return buffer_places(self._modules)


class InitialBuffers:
    """The buffers when an optimizer is made. By its first `step()` a forward pass has moved them."""

    def __init__(self, model: torch.nn.Module, frozen_parameters: Parameters) -> None:
        self._versions = [(p, p._version) for p in model.parameters() if p.requires_grad and not is_lazy(p)]
        is_base = sum(p.numel() for p in frozen_parameters.values() if not is_lazy(p)) > _LARGEST_FROZEN_STATE
        self._baseline: Baseline | None = Baseline(ModuleSlots(model, {} if is_base else frozen_parameters))

    def hand_to(self, buffers: Buffers) -> None:
        """If weights have been loaded since, other buffers will have come with them."""
        has_loaded = any(parameter._version != version for parameter, version in self._versions)
        if self._baseline is not None:
            buffers.start_from(self._baseline, may_have_loaded=has_loaded)

    def release(self) -> None:
        self._baseline = None


def _has_values(tensor: torch.Tensor) -> bool:
    """Lazy and offloaded tensors have none, and packed or sparse ones none that can be read one by one."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    is_packed = tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1) if is_dense else True
    return not (is_packed or tensor.is_meta)


def _is_quantized(module: torch.nn.Module) -> bool:
    own = [t for t in (*module.parameters(recurse=False), *module.buffers(recurse=False)) if not is_lazy(t)]
    return any(t.element_size() == 1 and t.dtype != torch.bool and t.numel() >= _QUANTIZED_FROM_VALUES for t in own)
