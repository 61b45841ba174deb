"""The work of `SwarmOptimizer`: the mean of this trainer's gradients since the last step, by samples."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from averager.compression.compressors.base import Named
from averager.compression.crossing import Pair
from averager.replica.documents import plain_copy
from averager.replica.replica import Tree, copy_into
from averager.replica.updates import GradientReplica
from averager_client._optim.work.base import Work
from averager_client._optim.work.carrying import Carrying, Sent


class GatheredGradients(Work):
    replica_type = GradientReplica
    _has_unseen_edits = False

    @functools.cached_property
    def _means(self) -> dict[str, torch.Tensor]:
        return self.pending

    def adopt_edits(self) -> None:
        """Offloaded weights have to cross for that, so of a step's batches only the first and the last are checked."""
        self._has_unseen_edits = bool(self.samples) and self.replica.weights.placement.is_offloaded
        if not self._has_unseen_edits:
            super().adopt_edits()

    def add_batch(self, gradients: Named | None, samples: int) -> None:
        super().add_batch(gradients, samples)
        if gradients is not None:
            self._gather(gradients, samples)

    def _gather(self, gradients: Named, samples: int) -> None:
        before, used = self.samples, self.used if self.samples else set()
        self.samples, self.used = 0, set()  # a mean that is left half updated counts for nothing
        part = samples / (before + samples)
        for mean, gradient in self._beside_means(gradients):
            if before:
                mean.lerp_(gradient.float(), part)
            else:
                mean.copy_(gradient)
        for name in self._means.keys() - gradients.keys():
            if not before:
                self._means[name].zero_()
            elif name in used:
                self._means[name].mul_(1 - part)
        self.samples, self.used = before + samples, {*used, *gradients}

    def _beside_means(self, gradients: Named) -> Iterator[Pair]:
        dense = {name: gradient for name, gradient in gradients.items() if gradient.layout == torch.strided}
        yield from self.replica.weights.placement.side_by_side(self._means, dense)
        for name in gradients.keys() - dense.keys():
            yield self._means[name], gradients[name].to(self._means[name].device).float().to_dense()

    def _adopt_unseen_edits(self) -> None:
        if self._has_unseen_edits:
            self._has_unseen_edits = False
            super().adopt_edits()

    def _outgoing(self) -> Named:
        self._adopt_unseen_edits()
        return self._means

    def _copy_tensors(self) -> Named:
        return {name: plain_copy(mean) for name, mean in self._means.items()}

    def _load_tensors(self, tensors: Named) -> None:
        copy_into(self._means, tensors)


class OverlappedGradients(Carrying, GatheredGradients):
    """It gathers in a second set of tensors while `pending` travels."""

    _hyperparameters: list[Tree] | None = None  # as they were last offered, or as a step has left them

    @functools.cached_property
    def _means(self) -> dict[str, torch.Tensor]:
        return self.replica.weights.placement.zeros(self.pending)

    def set_aside(self) -> None:
        super().set_aside()
        self.pending, self._means = self._means, self.pending
        self._hyperparameters = self.replica.inner.wrapped.hyperparameters()

    def forget(self) -> None:
        super().forget()
        self._hyperparameters = None

    def _take_back(self, sent: Sent) -> None:
        if sent.samples:
            self._gather({name: self.pending[name] for name in sent.used}, sent.samples)

    @contextmanager
    def _carrying(self, is_counted: bool) -> Iterator[None]:
        """What the script has set since the offer, such as the learning rate, is meant for the next step."""
        self._adopt_unseen_edits()
        wrapped = self.replica.inner.wrapped
        now = wrapped.hyperparameters()
        pairs = zip(now, self._hyperparameters or now, strict=True)
        edits = [{key: value for key, value in group.items() if value != old.get(key)} for group, old in pairs]
        yield
        self._hyperparameters = wrapped.hyperparameters()
        wrapped.set_hyperparameters(edits)

    def _copy_tensors(self) -> Named:
        if not (self._sent and self._sent.samples):
            return super()._copy_tensors()
        part, copies = self.samples / self.held_samples, plain_copy(self.pending)
        return {name: copy.lerp_(self._means[name].cpu(), part) if part else copy for name, copy in copies.items()}
