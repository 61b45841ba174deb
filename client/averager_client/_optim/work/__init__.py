"""What a trainer has done since the run's last step, beside its replica: gradients, or local steps."""

from averager_client._optim.work.base import Work

__all__ = ["Work"]
