"""The processes behind an optimizer: one, or the ranks of a DDP or FSDP2 job.

Rank 0 holds the whole replica, and does all that a trainer of one process does. The others give it their gradients,
and get its weights. Only under FSDP2 and DiLoCo do they also step an optimizer, on their own shards.
"""

import logging

import torch
from torch.nn.parallel import DistributedDataParallel

from averager.errors import ConfigError
from averager.replica.inner import WrappedOptimizers
from averager_client._optim.team.group import Group
from averager_client._optim.team.team import Progress, Team
from averager_client._ranks.ranks import Ranks
from averager_client._ranks.shards import sharding_modules

__all__ = ["Progress", "Team", "team_for", "warn_of_missing_group"]

logger = logging.getLogger("averager")

_ADVICE = "Pass process_group=dist.group.WORLD to the Averager, after dist.init_process_group()."


def team_for(model: torch.nn.Module, wrapped: WrappedOptimizers, ranks: Ranks | None, *, offload: bool) -> Team:
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise ConfigError(f"FullyShardedDataParallel flattens the parameters. Use fully_shard instead. {_ADVICE}")
    if ranks is not None:
        return Group(model, wrapped, ranks, offload=offload)
    if sharding_modules(model):
        raise ConfigError(f"The model is sharded, so its ranks must be one trainer. {_ADVICE}")
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        warn_of_missing_group()
    return Team(wrapped, offload=offload)


def warn_of_missing_group() -> None:
    logger.warning("Under DDP each rank is now a trainer of its own, and uploads the same gradient. %s", _ADVICE)
