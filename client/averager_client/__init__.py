"""Average tensors with the other trainers of a run. The names listed here are the whole public API."""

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

__all__ = [
    "AuthError",
    "Averager",
    "AveragerError",
    "ConfigError",
    "MismatchError",
    "NonFiniteError",
    "PeerError",
    "RoundFuture",
    "RoundResult",
    "RoundTimeout",
    "RunEnded",
    "TensorError",
]
