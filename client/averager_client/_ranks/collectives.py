"""Collective calls among a trainer's ranks.

All but tensors on a GPU go through a gloo group of Averager's own, which has no timeout unless a call asks for one:
rank 0 may wait for the swarm for days. A rank that dies closes its sockets, so the others still find out.
"""

import itertools
import logging
import pickle
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from averager.compression.crossing import pieces
from averager.errors import ConfigError

logger = logging.getLogger("averager")

_TO_CONNECT, _NEVER = timedelta(minutes=30), timedelta(days=3650)
_QUIET = timedelta(minutes=1)

_serials = defaultdict[str, "itertools.count[int]"](itertools.count)  # by group. Every rank counts alike.


class Collectives:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            expected = "a torch.distributed group that this process is in, such as dist.group.WORLD"
            raise ConfigError(f"process_group must be {expected}, found {group!r}.")
        self.rank, self.size, self._for_devices = group.rank(), group.size(), group
        self.global_ranks = set(dist.get_process_group_ranks(group))
        prefix = f"averager/{next(_serials[group.group_name])}"
        store = dist.PrefixStore(prefix, _store_of(group))  # type: ignore[attr-defined]
        self.spare_store: Any = dist.PrefixStore("spare", store)  # type: ignore[attr-defined]
        self._own: Any = dist.ProcessGroupGloo(store, self.rank, self.size, _TO_CONNECT)
        self._own._set_default_timeout(_NEVER)

    def exchange(self, value: object, patience: timedelta | None = None) -> list[Any]:
        """Each rank's value. Like torch's own calls for objects, it trusts the ranks with pickles."""
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = [int(size) for size in self._gather(torch.tensor([len(data)], device="cpu"), patience)]
        padded = torch.nn.functional.pad(data, (0, max(sizes) - len(data)))
        return [pickle.loads(each.numpy().data) for each in self._gather(padded)]

    @torch.inference_mode()  # the one mode in which any tensor can be written
    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrites it with rank 0's."""
        if tensor.numel():
            whole = tensor.contiguous()
            self._group_for(tensor).broadcast(whole.view(-1).view(torch.uint8), 0).wait()
            if whole is not tensor and not whole.equal(tensor):  # a constant may be an expanded view
                tensor.copy_(whole)

    @torch.inference_mode()
    def mix(self, tensor: torch.Tensor, share: float) -> None:
        """Overwrites it with the float32 sum of each rank's, times that rank's share. A share of 0 hides a NaN."""
        for (piece,) in pieces(tensor):
            total = torch.zeros(piece.shape, dtype=torch.float32, device=piece.device)
            if share:
                total.add_(piece, alpha=share)
            self._group_for(tensor).allreduce([total]).wait()
            piece.copy_(total)

    def _gather(self, tensor: torch.Tensor, patience: timedelta | None = None) -> list[torch.Tensor]:
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
        options.timeout = patience or _NEVER
        work = self._own.allgather([gathered], [tensor], options)
        with suppress(RuntimeError):  # the next wait raises it again, unless only this one's time has passed
            work.wait(_QUIET)
        if not work.is_completed():
            logger.warning("Rank %d waits for the other ranks of its trainer. All must make the same calls.", self.rank)
        work.wait()
        return gathered

    def _group_for(self, tensor: torch.Tensor) -> Any:
        return self._own if tensor.is_cpu else self._for_devices


def _store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)  # older releases of torch have no public way
