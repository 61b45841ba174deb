"""A keeper: a run's replica on the disk of a standalone peer, with no model and no GPU."""

from averager.keeper.keeper import Keeper
from averager.keeper.server import serving

__all__ = ["Keeper", "serving"]
