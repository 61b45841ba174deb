"""State of a model that no step can merge. It may exist, but it must not change."""

import weakref
from collections.abc import Container
from typing import Any

import torch

from averager.errors import ConfigError
from averager.replica.documents import Document, plain_part
from averager.replica.inner import WrappedOptimizers
from averager_client._optim.state.parameters import Parameters

in_this_process: "weakref.WeakSet[WrappedOptimizers]" = weakref.WeakSet()


def not_of_other_runs(frozen: Parameters, own: WrappedOptimizers) -> Parameters:
    """A script may train parts of one model in separate runs, and each then sees the other's part as frozen."""
    taken = set().union(*(other.parameter_ids for other in list(in_this_process) if other is not own))
    return {name: parameter for name, parameter in frozen.items() if id(parameter) not in taken}


class OutsideState:
    def __init__(self, model: torch.nn.Module, frozen: Parameters) -> None:
        self._frozen = frozen
        self._with_extra_state = {
            path or type(module).__name__: module
            for path, module in model.named_modules()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }
        self._sparse = {
            f"{path}.{name}".lstrip("."): (module, name)
            for path, module in model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.layout != torch.strided and name not in module._non_persistent_buffers_set
        }
        self._initial = self._fingerprints()

    def check(self, changed: Container[str]) -> None:
        """`changed` names the frozen parameters that have changed."""
        for name, parameter in self._frozen.items():
            if name in changed and parameter.grad is not None:
                raise ConfigError(
                    f"Parameter {name!r} is trained by an optimizer that is not part of the run, so each trainer's "
                    "goes its own way. Pass all the optimizers, as a list."
                )
        for what, fingerprint in self._fingerprints().items():
            if fingerprint != self._initial[what]:
                raise ConfigError(
                    f"{what} has changed, and cannot be merged between trainers. Keep it in a dense buffer."
                )

    def _fingerprints(self) -> dict[str, Any]:
        fingerprints: dict[str, Any] = {}
        for path, module in self._with_extra_state.items():
            fingerprints[f"The extra state of module {path!r}"] = _digest(module.get_extra_state())
        for name, place in self._sparse.items():
            buffer = getattr(*place).to_sparse_coo().coalesce()
            fingerprints[f"Sparse buffer {name!r}"] = _digest([buffer.indices(), buffer.values()])
        return fingerprints


def _digest(state: Any) -> bytes:
    return Document(plain_part(state if isinstance(state, dict) else {"": state})).digest()
