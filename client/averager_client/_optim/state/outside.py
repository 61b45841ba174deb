"""State of a model that no step can merge. It may exist, but it must not change."""

import weakref
from collections.abc import Container
from typing import Any

import torch

from averager.errors import ConfigError
from averager.replica.documents import Document, plain_part
from averager_client._optim.state.edits import digest_of_values
from averager_client._optim.state.parameters import Parameters
from averager_client._ranks.shards import is_sharded


class OutsideState:
    def __init__(self, model: torch.nn.Module, frozen: Parameters) -> None:
        self._with_gradients = self._watch_gradients(frozen)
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
        self._sharded = {name: p for name, p in frozen.items() if is_sharded(p) and p.is_floating_point()}
        self._initial = self._fingerprints()

    def check(self, changed: Container[str]) -> None:
        """`changed` names the frozen parameters that have changed."""
        for name in sorted(self._with_gradients):
            if name in changed:
                raise ConfigError(
                    f"Parameter {name!r} is trained by an optimizer that is not part of the run, so each trainer's "
                    "goes its own way. Pass all the optimizers, as a list."
                )
        for what, fingerprint in self._fingerprints().items():
            if fingerprint != self._initial[what]:
                advice = "Keep it in a dense buffer."
                raise ConfigError(f"{what} has changed, and cannot be merged between trainers. {advice}")

    def _watch_gradients(self, frozen: Parameters) -> set[str]:
        """The set grows as they get gradients, which another optimizer may have cleared again by the next step."""
        watched: dict[str, Any] = {n: p for n, p in frozen.items() if p.requires_grad and type(p) is torch.nn.Parameter}
        names = {name for name, parameter in watched.items() if parameter.grad is not None}
        for name, parameter in watched.items():
            hook = parameter.register_post_accumulate_grad_hook(lambda _, name=name: names.add(name))
            weakref.finalize(self, hook.remove)
        return names

    def _fingerprints(self) -> dict[str, Any]:
        fingerprints: dict[str, Any] = {}
        for path, module in self._with_extra_state.items():
            state = module.get_extra_state()
            plain = plain_part(state if isinstance(state, dict) else {"": state})
            fingerprints[f"The extra state of module {path!r}"] = Document(plain).digest()
        for name, place in self._sparse.items():
            buffer = getattr(*place)
            fingerprints[f"Sparse buffer {name!r}"] = id(buffer), buffer._version
        if self._sharded:
            fingerprints["A frozen parameter that is sharded"] = digest_of_values(self._sharded)
        return fingerprints
