"""The parameters that train, with float32 master weights for those that are narrower."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from averager.errors import ConfigError

_WRAPPERS = ("_orig_mod", "module")  # torch.compile's and DataParallel's, which only some trainers may use


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS) or name


def split_parameters(
    model: torch.nn.Module, inner: torch.optim.Optimizer
) -> tuple[dict[str, torch.nn.Parameter], dict[str, torch.nn.Parameter]]:
    """Those that train and those that are frozen, by name. Tied weights appear once."""
    optimized = {id(parameter) for group in inner.param_groups for parameter in group["params"]}
    named = dict(model.named_parameters())
    if len({plain_name(name) for name in named}) == len(named):
        named = {plain_name(name): parameter for name, parameter in named.items()}
    if strangers := optimized - set(map(id, named.values())):
        raise ConfigError(
            f"{len(strangers)} of the inner optimizer's parameters are not the model's. Pass a module that holds "
            "them all, such as a torch.nn.ModuleList."
        )
    trainable = {name: p for name, p in sorted(named.items()) if p.requires_grad and id(p) in optimized}
    if not trainable:
        raise ConfigError("The inner optimizer has no parameter that requires a gradient.")
    if odd := [name for name, parameter in trainable.items() if not parameter.is_floating_point()]:
        raise ConfigError(f"Parameter {odd[0]!r} has dtype {trainable[odd[0]].dtype}. Only real ones can be trained.")
    return trainable, {name: parameter for name, parameter in sorted(named.items()) if name not in trainable}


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
        """The weights at full precision. After changing them, call `publish`."""
        return {name: self._masters.get(name, parameter.detach()) for name, parameter in self.parameters.items()}

    def publish(self) -> None:
        for name, master in self._masters.items():
            self.parameters[name].detach().copy_(master)

    def adopt_edits(self) -> None:
        """What the user has done to a narrow parameter, such as clamping it, must not be lost with the next step."""
        for name, master in self._masters.items():
            parameter = self.parameters[name].detach()  # its version would not show an edit through `.data`
            torch.where(master.to(parameter.dtype) == parameter, master, parameter, out=master)

    @contextmanager
    def at_full_precision(self, gradients: Mapping[str, torch.Tensor | None]) -> Iterator[None]:
        """Lends the parameters their master weights and these gradients, for the inner optimizer to work on.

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
            self.publish()
