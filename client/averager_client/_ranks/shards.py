"""FSDP2's tensors, of which each rank holds a part. Nothing of FSDP is imported unless a script uses it."""

from typing import Any

import torch


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> torch.Tensor:
    part: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def holders_of(tensor: Any) -> set[int]:
    """By their ranks in the whole job."""
    return set(tensor.device_mesh.mesh.flatten().tolist())


def gathered(tensor: Any) -> torch.Tensor:
    """A collective call."""
    whole: torch.Tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return whole


def room_for_whole(shape: torch.Size, dtype: torch.dtype, like: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=like.device_mesh.device_type if is_sharded(like) else like.device)


def sharded_like(like: Any, whole: torch.Tensor) -> torch.Tensor:
    """From a tensor that every rank has."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = like.device_mesh
    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, like.placements)


def reshard(modules: list[Any]) -> None:
    """After a forward pass with no backward pass, a module may still show whole copies in place of its parameters."""
    for module in modules:
        module.reshard()


def sharding_modules(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "set_requires_gradient_sync")]
