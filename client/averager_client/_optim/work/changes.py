"""The work of `DiLoCo`: the model moves away from the shared weights, and `pending` gets the difference to send."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from averager.compression.compressors.base import Named
from averager.compression.crossing import pieces
from averager.compression.devices import HOST, stack_on
from averager.errors import MismatchError
from averager.replica.documents import plain_copy
from averager.replica.fragments import fragment_at
from averager.replica.replica import Tree
from averager.replica.updates import DilocoReplica
from averager_client._optim.work.base import Work
from averager_client._optim.work.carrying import Carrying, Sent

logger = logging.getLogger("averager")

_TAKEN_UP = 0.5


class LocalSteps(Work):
    replica_type = DilocoReplica
    steps_locally = True
    local_steps: int  # in which every fragment has its turn
    batches = 0  # since the offer that the last outer step followed
    _sent_batches: int | None = None  # those among them that a later offer holds

    @property
    def is_due(self) -> bool:
        return self.batches >= self._batches_for(self.replica.history.step)

    @property
    def is_next_due(self) -> bool:
        """The outer step after the one in flight."""
        return self.batches - (self._sent_batches or 0) >= self._batches_for(self.replica.history.step + 1)

    def add_batch(self, gradients: Named | None, samples: int) -> None:
        super().add_batch(gradients, samples)
        self.batches, inner = self.batches + 1, self.replica.inner
        if gradients is not None:
            inner.step(gradients)
            self.samples += samples
            self.used |= gradients.keys()
        elif samples and not self._has_finite_weights():
            logger.warning("This trainer's work since the last step is dropped: its weights are not finite.")
            counts = self.batches, self._sent_batches
            self.forget()
            self.batches, self._sent_batches = counts
        last = self._local_steps_in(self.replica.history.step + 1 + (self._sent_batches is not None))
        inner.schedule.advance_to(min(inner.schedule.position + 1, last))

    def pass_over(self) -> None:
        self.batches, self._sent_batches = 0, None

    @contextmanager
    def making_way(self, *, is_own: bool) -> Iterator[None]:
        with super().making_way(is_own=is_own):
            yield
        self.forget()

    def forget(self) -> None:
        super().forget()
        if self.replica.history.step:  # at the start, the count goes on even if the weights were replaced
            self.batches = 0
        self._sent_batches = None
        self.replica.weights.assign(self.replica.shared_weights)
        self._keep_schedule_in_line()

    def show_shared(self) -> Callable[[], None]:
        self.adopt_edits()
        own, show_own_buffers = self._copy_tensors(), super().show_shared()
        self.replica.weights.assign(self.replica.shared_weights)

        def show_own() -> None:
            show_own_buffers()
            self._load_tensors(own)

        return show_own

    def save(self) -> Tree:
        fragments = {"fragments": self.fragments} if self.fragments > 1 else {}
        return super().save() | {"batches": self.batches} | fragments

    def check(self, saved: Mapping[str, Any]) -> None:
        """A keeper's snapshot has no batches, and does not say."""
        super().check(saved)
        if "batches" in saved and (fragments := saved.get("fragments", 1)) != self.fragments:
            raise MismatchError(
                f"The state was saved with fragments={fragments}, which its steps are counted in, and this DiLoCo has "
                f"{self.fragments}. To change that, start a new run from the model's weights."
            )

    def load(self, saved: Mapping[str, Any]) -> None:
        super().load(saved)
        self.batches = saved.get("batches", 0)

    def _local_steps_in(self, outer_steps: int) -> int:
        return outer_steps * self.local_steps // self.fragments

    def _batches_for(self, step: int) -> int:
        return self._local_steps_in(step + 1) - self._local_steps_in(step)

    def _has_finite_weights(self) -> bool:
        pairs = self.replica.weights.placement.side_by_side(self.pending, self.replica.weights.parameters)
        return bool(stack_on(HOST, [piece.isfinite().all() for _, piece in pairs]).all())

    def _keep_schedule_in_line(self) -> None:
        self.replica.inner.schedule.advance_to(self._local_steps_in(self.replica.history.step))

    def _outgoing(self) -> Named:
        return self._write_changes(fragment_at(self.replica.history.step, self.pending, self.fragments))

    def _write_changes(self, changes: Named) -> Named:
        weights, shared = self.replica.weights, self.replica.shared_weights
        if weights.has_masters:
            values = weights.values
            return {name: torch.sub(shared[name], values[name], out=change) for name, change in changes.items()}
        # From the shared weights as the parameters have rounded them, since that error is nothing that was learnt.
        parameters = {name: weights.parameters[name] for name in changes}
        for name, parameter in parameters.items():
            for change, piece in pieces(changes[name], shared[name]):
                change.copy_(piece.to(parameter.dtype))
        for change, piece in weights.placement.side_by_side(changes, parameters):
            change.sub_(piece)
        return changes

    def _copy_tensors(self) -> Named:
        weights = self.replica.weights
        if weights.placement.is_offloaded:
            return weights.placement.copies(weights.values)
        return {name: plain_copy(weight) for name, weight in weights.values.items()}

    def _load_tensors(self, tensors: Named) -> None:
        self.replica.weights.assign(tensors)


class StreamedSteps(Carrying, LocalSteps):
    """After a step its fragment is the new shared weights, plus what this trainer has learnt that the step lacks."""

    def set_aside(self) -> None:
        super().set_aside()
        self._sent_batches = self.batches

    def _take_back(self, sent: Sent) -> None:
        self.samples, self.used = self.samples + sent.samples, self.used | sent.used

    @contextmanager
    def _carrying(self, is_counted: bool) -> Iterator[None]:
        self.adopt_edits()
        shared = fragment_at(self.replica.history.step, self.replica.shared_weights, self.fragments)
        rest = self._write_changes({name: torch.empty_like(weight) for name, weight in shared.items()})
        for name in rest if is_counted else ():
            rest[name].sub_(self.pending[name])
        yield
        if is_counted:
            self._take_up_errors(rest)
        self.replica.weights.assign({name: torch.sub(shared[name], part, out=part) for name, part in rest.items()})
        self.batches, self._sent_batches = 0 if self._sent_batches is None else self.batches - self._sent_batches, None
        self._keep_schedule_in_line()

    def _take_up_errors(self, rest: Named) -> None:
        """Some of what top-k has left out goes back into this trainer's weights, and so into its next change.

        Otherwise each step would undo nearly all of its local steps, and it would learn the same things again.
        """
        for name, error in self.sparse_errors().items():
            if name in rest:
                rest[name].add_(error.to(rest[name].device), alpha=_TAKEN_UP)
                self.used.add(name)
                with torch.inference_mode():
                    error.mul_(1 - _TAKEN_UP)
