"""Average tensors with the other trainers of a run. These names and the two frameworks' adapters are the public API."""

from averager.errors import (
    AuthError,
    AveragerError,
    ConfigError,
    MismatchError,
    NonFiniteError,
    PeerError,
    RoundTimeout,
    RunEnded,
    TensorError,
)
from averager_client._data.sampler import SwarmSampler
from averager_client._optim.diloco import DiLoCo
from averager_client._optim.swarm_optimizer import SwarmOptimizer
from averager_client._rounds.averager import Averager
from averager_client._rounds.results import RoundFuture, RoundResult

__all__ = [
    "AuthError",
    "Averager",
    "AveragerError",
    "ConfigError",
    "DiLoCo",
    "MismatchError",
    "NonFiniteError",
    "PeerError",
    "RoundFuture",
    "RoundResult",
    "RoundTimeout",
    "RunEnded",
    "SwarmOptimizer",
    "SwarmSampler",
    "TensorError",
]
