"""A snapshot's weights and buffers as a safetensors file, under the keys of the model's `state_dict()`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors
import safetensors.torch
import torch

from averager.replica.histories import history_from_tree
from averager.wire import pb


class Export(NamedTuple):
    history: pb.History
    tensors: dict[str, torch.Tensor]
    missing: list[str]  # the keys of frozen tensors, which no snapshot holds
    has_drifted: bool  # these are a keeper's weights, which differ from the trainers'

    @classmethod
    def of(cls, snapshot: Mapping[str, Any]) -> Self:
        """The first release states no keys, and its plain names have to do."""
        held, names = {**snapshot["weights"], **snapshot["buffers"]}, dict(snapshot.get("names", {}))
        names |= {name: name for name in held.keys() - names.values()}
        tensors, taken = {}, set()
        for key, name in names.items():
            if name in held:  # safetensors refuses tensors that share their memory, as tied weights do
                tensors[str(key)] = held[name].clone() if name in taken else held[name].contiguous()
                taken.add(name)
        missing = [key for key in names if key not in tensors]
        return cls(history_from_tree(snapshot["history"]), tensors, missing, bool(snapshot.get("drifted")))

    def write(self, path: Path, run: str) -> None:
        metadata = {"format": "pt", "run": run, "step": str(self.history.step), "samples": str(self.history.samples)}
        mode = path.stat().st_mode
        try:
            safetensors.torch.save_file(self.tensors, path, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(error) from None
        path.chmod(mode)  # the library makes a new file, which only its owner could read
