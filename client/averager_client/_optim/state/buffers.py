"""A replica's buffers are the tensors in a module's `state_dict()` that the inner optimizer does not train."""

import torch
from torch.nn.parameter import is_lazy

from averager.replica.buffers import Buffers
from averager_client._optim.state.names import by_plain_name, plain_name
from averager_client._optim.state.parameters import Parameters

_QUANTIZED_FROM_VALUES = 2  # a one-byte scalar is a flag, not a weight
_LARGEST_FROZEN_STATE = 2**24  # values. More is a base model, which may still be loaded after the optimizer is made.


class ModuleSlots:
    """A module may replace a buffer, or register one late, so each is looked up again when it is needed."""

    def __init__(self, model: torch.nn.Module, frozen_parameters: Parameters) -> None:
        self._model, self._parameters = model, frozen_parameters
        quantized = {id(module) for module in model.modules() if _is_quantized(module)}
        self.frozen = {*frozen_parameters, *(name for name, (m, _) in self._places().items() if id(m) in quantized)}

    def read(self) -> dict[str, torch.Tensor]:
        buffers = {name: module._buffers[own] for name, (module, own) in self._places().items()}
        named = sorted({**buffers, **self._parameters}.items())
        return {name: tensor.detach() for name, tensor in named if tensor is not None and _has_values(tensor)}

    def reshape(self, name: str, like: torch.Tensor) -> None:
        own = name.rpartition(".")[2]
        modules = {plain_name(f"{path}.{own}".lstrip(".")): module for path, module in self._model.named_modules()}
        module, own = self._places().get(name) or (modules.get(name), own)
        if (
            module is None
            or own in module._non_persistent_buffers_set
            or own in module._parameters
            or own in vars(module)
        ):
            return
        old: torch.Tensor | None = module._buffers.get(own)
        if old is None:
            module.register_buffer(own, torch.zeros_like(like, device=next(self._model.parameters()).device))
        elif isinstance(old, torch.nn.UninitializedBuffer):
            old.materialize(like.shape)
        elif _has_values(old):
            old.data = old.new_zeros(like.shape)

    def _places(self) -> dict[str, tuple[torch.nn.Module, str]]:
        places = {
            f"{path}.{name}".lstrip("."): (module, name)
            for path, module in self._model.named_modules()
            for name in list(module._buffers)
            if name not in module._non_persistent_buffers_set
        }
        return by_plain_name(places)


class InitialBuffers:
    """The buffers when an optimizer is made. By its first `step()` a forward pass has moved them."""

    def __init__(self, model: torch.nn.Module, frozen_parameters: Parameters) -> None:
        self._versions = [(p, p._version) for p in model.parameters() if p.requires_grad and not is_lazy(p)]
        is_base = sum(p.numel() for p in frozen_parameters.values() if not is_lazy(p)) > _LARGEST_FROZEN_STATE
        self._buffers: Buffers | None = Buffers(ModuleSlots(model, {} if is_base else frozen_parameters))

    def make_start_of(self, buffers: Buffers) -> None:
        """If weights have been loaded since, other buffers will have come with them."""
        has_loaded = any(parameter._version != version for parameter, version in self._versions)
        if self._buffers is not None:
            buffers.count_from(self._buffers, may_have_loaded=has_loaded)

    def release(self) -> None:
        self._buffers = None


def _has_values(tensor: torch.Tensor) -> bool:
    """Lazy and offloaded tensors have none, and packed or sparse ones none that can be read one by one."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (
        tensor.is_meta or tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1)
    )


def _is_quantized(module: torch.nn.Module) -> bool:
    own = [t for t in (*module.parameters(recurse=False), *module.buffers(recurse=False)) if not is_lazy(t)]
    return any(t.element_size() == 1 and t.dtype != torch.bool and t.numel() >= _QUANTIZED_FROM_VALUES for t in own)
