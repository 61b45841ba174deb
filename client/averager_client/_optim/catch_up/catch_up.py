"""Brings a replica that is behind to the run's head, by replaying a donor's steps or from its snapshot."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import torch

from averager.compression.compressors.base import Payload
from averager.errors import MismatchError, ProtocolError
from averager.replica.answers import checking
from averager.replica.replica import Tree, require_no_nan
from averager.replica.steps import CommittedStep
from averager.wire import pb
from averager_client._link.waiting import Deadline
from averager_client._optim.advertiser import Advertiser
from averager_client._optim.catch_up.download import Download
from averager_client._optim.catch_up.other_lineage import fetch_snapshot
from averager_client._optim.catch_up.retries import Retries
from averager_client._optim.losses import Losses
from averager_client._optim.recorder import Recorder
from averager_client._optim.work import Work
from averager_client._rounds.context import TrainerContext

logger = logging.getLogger("averager")

_POLL_SECONDS = 0.1
_LARGEST_SNAPSHOT_MODELS = 16  # no optimizer's state is anywhere near this many times its model
_LARGEST_SNAPSHOT_EXTRA_BYTES = 2**28


class CatchUp:
    def __init__(
        self, trainer: TrainerContext, work: Work, advertiser: Advertiser, recorder: Recorder, losses: Losses
    ) -> None:
        self.is_late = False  # it has caught up with a run under way, and taken no step since
        self._trainer, self._work, self._replica = trainer, work, work.replica
        self._advertiser, self._recorder, self._losses = advertiser, recorder, losses
        state_bytes = sum(t.nbytes for t in (*work.pending.values(), *work.replica.buffers.current().values()))
        self._largest_bytes = _LARGEST_SNAPSHOT_MODELS * state_bytes + _LARGEST_SNAPSHOT_EXTRA_BYTES

    def to_head(self, *, returning: bool) -> None:
        """With `returning`, the run is asked to wait for this trainer once it is close."""
        replica, retries = self._replica, Retries(self._trainer.timeout_seconds)
        had_work = bool(self._work.held_samples and replica.history.samples)
        while (status := self._status_once_there_is_a_head()).donors:
            # A keeper's weights may be the ones that have drifted, and then only a trainer has better ones.
            trainers = [donor for donor in status.donors if not donor.is_keeper]
            request = retries.next_request(trainers if trainers and replica.is_disowned else status.donors)
            request.MergeFrom(pb.StateRequest(since=replica.history, head=status.head))
            try:
                replica.watches_drift = bool(trainers)
                with self._trainer.waits:
                    self._fetch(request, returning=returning)
            except (ProtocolError, MismatchError) as error:
                retries.failed(request.donor, error)
                continue
            finally:
                replica.watches_drift = True
            retries.succeeded()
            logger.info("Caught up from %r, to step %d.", request.donor.name, replica.history.step)
            if not returning and replica.history.samples >= request.head.samples:
                self._advertiser.publish(confirm=True)
                break  # a run that does not wait would always be a little further
        if had_work and not self._work.held_samples:
            logger.warning(
                "The run went on without this trainer, so its gradients were stale and are dropped. "
                "If that keeps happening, raise `patience` or use smaller batches."
            )

    def to_other_lineage(self) -> bool:
        """Takes on the state and the late shapes of a lineage that has come further. Returns whether there was one.

        One that really differs is an error, unless all its trainers are paused, and so may just be left over.
        """
        other = pb.OtherLineage()

        def find() -> pb.OtherLineage:
            other.CopyFrom(self._advertiser.publish(confirm=True).other_lineage)
            return pb.OtherLineage() if other.lineage in self._trainer.former_lineages else other

        buffers = self._replica.buffers.current()
        try:
            snapshot = fetch_snapshot(self._trainer, find, self._check_other, buffers, self._largest_bytes)
        except MismatchError as error:
            if other.is_training:
                raise
            logger.warning("Trainer %r is further on, with a model of its own. %s", other.donors[0].name, error)
            return False
        if snapshot is not None:
            with self._work.changing():
                self._take_in({"snapshot": snapshot})
            self.is_late = True
        return snapshot is not None

    def replay(self, documents: Iterable[dict[str, Any]]) -> None:
        """For the steps in a store, up to the first that does not fit."""
        with self._work.changing():
            all(map(self._take_in, documents))

    def _status_once_there_is_a_head(self) -> pb.HeadStatus:
        deadline, told = Deadline(self._trainer.timeout_seconds), ""
        while (status := self._advertiser.publish(confirm=True)).hold:
            if status.hold != told:
                logger.warning("Waiting: %s.", told := status.hold)
            deadline.run(asyncio.sleep(_POLL_SECONDS), lambda: status.hold)
        return status

    def _check_other(self, other: pb.OtherLineage, snapshot: Tree) -> None:
        self._replica.check(snapshot)
        if self._advertiser.lineage_with(self._replica.buffers.statistics(snapshot["buffers"])) != other.lineage:
            raise MismatchError(
                f"This trainer, a {self._advertiser.terms}, does not fit its run. The parameters match, so the run "
                "has other buffers, or differs in target_batch_size, fragments, topk, PowerSGD rank or reduction."
            )

    def _fetch(self, request: pb.StateRequest, *, returning: bool) -> None:
        replica = self._replica
        with closing(Download(self._trainer, request, self._largest_bytes, replica.check)) as download:
            for document in download.documents():
                with self._work.changing():
                    if not self._take_in(document):
                        raise ProtocolError("its steps do not fit this trainer's weights")
                self.is_late = replica.history.step > 0
                if replica.history.samples >= request.head.samples:
                    # Not only at the answer's end, which never comes if the run steps faster than this one replays.
                    self._advertiser.returning = returning
                    self._advertiser.publish(confirm=False)
                    if not returning:
                        return
        if replica.history.samples < request.head.samples:  # its peer was given a step's mean, and it was not
            raise ProtocolError("it has not reached the head itself")

    def _take_in(self, document: dict[str, Any]) -> bool:
        """Returns false for a step that does not follow from this replica."""
        if "snapshot" not in document:
            step = self._checked_step(document)
            return step.plan.step.history.id == self._replica.history.id and self._replay(step)
        with checking():
            require_no_nan(document["snapshot"], self._replica.buffers.current())
        self._losses.before_adopting(document["snapshot"])
        self._recorder.adopt(document["snapshot"])
        self._advertiser.update_lineage()
        return True

    def _checked_step(self, document: dict[str, Any]) -> CommittedStep:
        try:
            with checking():
                step = CommittedStep.from_tree(document["step"])
                step.require_lengths(self._lengths_for(step.plan.step))
                return step
        except ProtocolError:
            # It may carry a table that this model lacks. The snapshot that is sent next then shows which.
            self._replica.disown_history()
            self._recorder.journal.clear()
            raise

    def _replay(self, step: CommittedStep) -> bool:
        is_in_step = self._recorder.replay(step, lambda: self._expand(step))
        self._advertiser.show_step()
        return is_in_step

    def _expand(self, step: CommittedStep) -> Payload:
        mean = self._room_for(step.plan.step)
        with torch.inference_mode():
            self._trainer.compression.compressor(mean).expand(step.means, mean)
        return mean

    def _lengths_for(self, step: pb.Step) -> list[int]:
        return self._trainer.compression.compressor(self._room_for(step)).lengths()

    def _room_for(self, step: pb.Step) -> Payload:
        return self._work.payload(step.history.step, step.tables)
