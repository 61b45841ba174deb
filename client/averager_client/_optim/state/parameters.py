"""Which of a module's parameters train, and under which names."""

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
