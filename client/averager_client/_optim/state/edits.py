"""Noticing that a script has changed the weights behind the optimizer's back."""

import torch

from averager.compression.compressors.base import Named
from averager.replica.replica import Replica
from averager.replica.sketch import sketch

_EXCERPT_VALUES = 1024
_STEPS_OF_AN_EDIT = 3


def fingerprint(weights: Named) -> object:
    """It changes when any weight is written, moved or cast."""
    return [weight.data_ptr() for weight in weights.values()], sketch(weights.values())


class Excerpt:
    """A few values of the largest weight, as a step has left them. Taking it does not wait for the device."""

    def __init__(self, replica: Replica, earlier: "Excerpt | None") -> None:
        self.history_id = replica.history.id
        self._replica, self._values = replica, _read(replica)
        self._earlier_values = earlier._values if earlier else self._values

    def has_changed(self) -> bool:
        """Wholesale, as by loading or casting. Clamping changes few values, and rescaling no more than a step does."""
        now = _read(self._replica)
        change, last_step = (self._values.cpu() - other.cpu().float() for other in (now, self._earlier_values))
        is_far = change.norm() > _STEPS_OF_AN_EDIT * last_step.norm()
        return now.dtype != self._values.dtype or bool(is_far and 2 * change.count_nonzero() > len(change))


def _read(replica: Replica) -> torch.Tensor:
    values = max(replica.shared_weights.values(), key=torch.Tensor.numel).detach().flatten()
    return values[:: len(values) // _EXCERPT_VALUES | 1].clone()  # an odd stride, to meet every column
