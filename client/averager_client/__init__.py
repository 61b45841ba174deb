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
from averager_client._averager import Averager
from averager_client._results import RoundFuture, RoundResult
from averager_client._training.diloco import DiLoCo
from averager_client._training.swarm_optimizer import SwarmOptimizer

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
    "TensorError",
]
