"""What rank 0 can instruct the ranks to do. An instruction runs on all ranks at once, rank 0 included."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from averager.compression.compressors.base import Named, shapes_of
from averager.compression.crossing import copy_out
from averager.errors import ConfigError
from averager.replica.inner import WrappedOptimizers
from averager_client._optim.state.buffers import ModuleSlots
from averager_client._optim.state.edits import digest_of_values
from averager_client._optim.state.names import by_plain_name
from averager_client._optim.team.logbook import Logbook
from averager_client._optim.team.team import Finding, Progress, examine
from averager_client._ranks import shards
from averager_client._ranks.ranks import Ranks


class Rank:
    def __init__(self, model: torch.nn.Module, wrapped: WrappedOptimizers, ranks: Ranks, logbook: Logbook) -> None:
        self._model, self._wrapped, self._ranks, self._logbook = model, wrapped, ranks, logbook
        self._parameters = by_plain_name(dict(model.named_parameters()))
        self.progress = Progress()

    def describe(self) -> str:
        """What must be equal on all ranks, or their collective calls would not match."""
        if lazy := [name for name, parameter in self._parameters.items() if is_lazy(parameter)]:
            raise ConfigError(f"Parameter {lazy[0]!r} is lazy. With a process_group, run a forward pass first.")
        for name, parameter in self._parameters.items():
            if shards.is_sharded(parameter) and not shards.holders_of(parameter) <= self._ranks.global_ranks:
                raise ConfigError(f"Parameter {name!r} has shards on ranks that are not in the process_group.")
        forms = [(name, p.shape, p.dtype, p.requires_grad) for name, p in self._parameters.items()]
        return f"{self._wrapped.name} {len(self._wrapped.groups)} {forms}"

    def gradient_of(self, name: str) -> torch.Tensor | None:
        return self._parameters[name].grad

    def hear(self, progress: Progress, hyperparameters: list[dict[str, Any]], schedule: Any, position: int) -> None:
        if self._ranks.rank:
            if position != self._wrapped.schedule.position:
                self._wrapped.schedule.restore(schedule, position)
            self._wrapped.set_hyperparameters(hyperparameters)
            self.progress = progress

    def combine_gradients(self, names: list[str], samples: list[int]) -> tuple[list[Finding], bool]:
        """Gives every rank the mean by samples, unless DDP or FSDP2 has averaged the gradients already.

        Returns each rank's finding, and whether they had.
        """
        whole = {name: g for name, g in self._gradients(names).items() if not shards.is_sharded(g)}
        digests = self._ranks.agree("step()", lambda: (tuple(whole), digest_of_values(whole)))
        if is_unmixed := len(set(digests)) > 1:
            for name in sorted({name for used, _ in digests for name in used}):
                parameter = self._parameters[name]
                parameter.grad = whole[name].to_dense() if name in whole else torch.zeros_like(parameter)
                self._ranks.mix(parameter.grad, list(map(float, samples)))
        own = {name: shards.local_part(gradient) for name, gradient in self._gradients(names).items()}
        return self._ranks.agree("step()", lambda: examine(own, self._logbook)), not is_unmixed

    def share_weights(self, names: list[str]) -> None:
        for name in names:
            self._ranks.broadcast(self._parameters[name].detach())

    def share_buffers(self, forms: Named) -> None:
        if forms:
            slots = ModuleSlots(self._model, {name: p for name, p in self._parameters.items() if name in forms})
            shapes = shapes_of(slots.read())
            slots.reshape({name: form for name, form in forms.items() if shapes.get(name) != form.shape})
            live = slots.read()
            for name in forms:
                self._ranks.broadcast(live[name])

    def gather(self, name: str, is_gradient: bool) -> torch.Tensor:
        return shards.gathered(self.gradient_of(name) if is_gradient else self._parameters[name])

    def scatter(self, name: str, *, whole: torch.Tensor | None = None) -> None:
        parameter = self._parameters[name]
        shards.local_part(parameter).copy_(shards.local_part(self._spread(name, parameter, whole)))

    def step_shards(self) -> None:
        def step() -> None:
            with torch.no_grad(), torch.autocast(next(self._model.parameters()).device.type, enabled=False):
                self._wrapped.step()

        self._ranks.agree("step()", step)

    def gather_state(self, name: str, key: str) -> torch.Tensor:
        return shards.gathered(self._state_of(name)[key])

    def replace_state(self, scalars: dict[str, dict[str, Any]]) -> None:
        """By parameter. `scatter_state` then adds the tensors."""
        for optimizer in self._wrapped.optimizers:
            optimizer.state.clear()
        counts_on_device = any(group.get("fused") or group.get("capturable") for group in self._wrapped.groups)
        for name, entry in scalars.items():
            for key, value in entry.items():
                is_on_device = torch.is_tensor(value) and (counts_on_device or key != "step")
                self._state_of(name)[key] = value.to(self._parameters[name].device) if is_on_device else value

    def scatter_state(self, name: str, key: str, form: torch.Tensor, *, whole: torch.Tensor | None = None) -> None:
        self._state_of(name)[key] = self._spread(name, form, whole).to(self._parameters[name].device)

    def _gradients(self, names: list[str]) -> dict[str, torch.Tensor]:
        return {name: gradient for name in names if (gradient := self._parameters[name].grad) is not None}

    def _state_of(self, name: str) -> dict[str, Any]:
        parameter = self._parameters[name]
        owns = (o for o in self._wrapped.optimizers for g in o.param_groups for p in g["params"] if p is parameter)
        state: dict[str, Any] = next(owns).state[parameter]
        return state

    def _spread(self, name: str, form: torch.Tensor, whole: torch.Tensor | None) -> torch.Tensor:
        """Rank 0's tensor, laid out over the ranks as a parameter is."""
        parameter = self._parameters[name]
        room = shards.room_for_whole(form.shape, form.dtype, parameter)
        if whole is not None:
            copy_out({name: whole}, {name: room})
        self._ranks.broadcast(room)
        return shards.sharded_like(parameter, room) if shards.is_sharded(parameter) else room
