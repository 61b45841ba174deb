"""Tells the leader how far a replica has come, and learns from the answer where it stands in its run."""

import hashlib

from averager.compression.compressors.base import Named
from averager.wire import pb
from averager.wire.manifests import digest_of
from averager_client._link.waiting import Deadline
from averager_client._optim.losses import Losses
from averager_client._optim.work import Work
from averager_client._rounds.context import OPTIMIZER_KEY, TrainerContext


class Advertiser:
    def __init__(self, trainer: TrainerContext, work: Work, terms: str, constants: pb.Training, losses: Losses) -> None:
        """`constants` holds what is the same in each of its advertisements."""
        self.terms, self._constants, self._losses = terms, constants, losses
        self.has_met_keeper = False
        self.returning = False  # it has nearly caught up, so the next step should wait for it
        self._trainer, self._work, self._replica = trainer, work, work.replica
        self.lineage = self.lineage_with(work.replica.buffers.statistics())

    def publish(self, *, confirm: bool, deadline: Deadline | None = None) -> pb.HeadStatus:
        """With `confirm` it waits for the answer to this advertisement, and otherwise returns the last one."""
        trainer, history = self._trainer, self._replica.history
        if not history.step:  # the first forward pass may have sized some buffers
            self.update_lineage()
        training = pb.Training(serial=next(trainer.serials), lineage=self.lineage, history=history)
        training.accumulated, training.returning = self._work.held_samples, self.returning
        training.MergeFrom(self._constants)
        self.show_step()
        with trainer.waits:
            deadline = deadline or Deadline(trainer.timeout_seconds)
            status = trainer.link.publish(training, OPTIMIZER_KEY, deadline, confirm=confirm)
        self.has_met_keeper |= status.has_keeper
        self._losses.on_status(status)
        self._work.expected_tables.update(status.tables)
        return status

    def lineage_with(self, statistics: Named) -> bytes:
        """A digest of all that trainers must agree on. Tables are left out, since each step names its own."""
        trainer, tensors = self._trainer, {**self._work.pending, **statistics}
        digest = digest_of([pb.TensorSpec(name=name, shape=tensor.shape) for name, tensor in tensors.items()])
        lineage = f"{digest.hex()} {trainer.compression.rank} {trainer.reduction} {self.terms}"
        lineage += " sparse" if trainer.compression.is_sparse else ""
        return hashlib.blake2b(lineage.encode()).digest()[:16]

    def update_lineage(self) -> bool:
        """Returns whether it has changed."""
        before, self.lineage = self.lineage, self.lineage_with(self._replica.buffers.statistics())
        return self.lineage != before

    def show_step(self) -> None:
        activity, step = self._trainer.activity, self._replica.history.step
        if not activity.HasField("step") or activity.step != step:
            activity.step = step
            self._trainer.link.show(activity)
