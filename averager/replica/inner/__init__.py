"""The script's own optimizers and schedulers, as part of a replica."""

from averager.replica.inner.optimizer import InnerOptimizer
from averager.replica.inner.wrapped import WrappedOptimizers

__all__ = ["InnerOptimizer", "WrappedOptimizers"]
