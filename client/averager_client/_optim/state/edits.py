"""Noticing that a script has changed the weights behind the optimizer's back."""

import torch

from averager.compression.compressors.base import Named
from averager.compression.devices import HOST, stack_on
from averager.replica.buffers.comparing import excerpt
from averager.replica.documents import Document
from averager.replica.replica import Replica
from averager_client._ranks.shards import local_part

_EXCERPT_VALUES = 1024
_STEPS_OF_AN_EDIT = 3


def fingerprint(weights: Named) -> object:
    """It changes when any weight is written, moved or cast."""
    return [local_part(weight).data_ptr() for weight in weights.values()], digest_of_values(weights)


def digest_of_values(tensors: Named) -> bytes:
    """Of each one's norm and an excerpt, which needs one wait for the device and next to none of its memory."""
    parts = [torch.zeros(1, dtype=torch.float32, device=HOST)]
    for tensor in (local_part(tensor).detach().to_dense() for tensor in tensors.values()):
        norm = torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
        parts += norm.float(), excerpt(tensor)
    return Document(stack_on(HOST, parts)).digest()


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
