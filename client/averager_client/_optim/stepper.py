"""Takes a replica through the run's steps, and back to the head whenever it falls behind.

- At most one step is in flight, from `begin` until `finish`. Its payload is `work.pending`, which must not change.
- The journal holds consecutive steps up to the replica's history, or nothing.
"""

import hashlib
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

import torch

from averager.compression.compressors.base import Named, Payload
from averager.errors import Behind, MismatchError, NonFiniteError, NoWeight, PeerError, ProtocolError
from averager.replica.journal import Journal
from averager.replica.replica import Replica, Tree, require_no_nan
from averager.replica.steps import CommittedStep
from averager.wire import pb
from averager.wire.manifests import digest_of
from averager_client._link import background
from averager_client._link.waiting import Deadline
from averager_client._optim.catch_up.donor import DonorService
from averager_client._optim.catch_up.download import Download, checking
from averager_client._optim.catch_up.retries import Retries
from averager_client._optim.catch_up.rivals import fetch_snapshot
from averager_client._optim.work import Work
from averager_client._rounds.context import OPTIMIZER_KEY, TrainerContext
from averager_client._rounds.inputs import SOURCE_DTYPES
from averager_client._rounds.keys import KeyState
from averager_client._rounds.results import RoundResult
from averager_client._rounds.round import Round

logger = logging.getLogger("averager")

ReadSettings = Callable[[Replica], Tree]

_LARGEST_SNAPSHOT_MODELS = 16  # no optimizer's state is anywhere near this many times its model
_LARGEST_SNAPSHOT_EXTRA_BYTES = 2**28


class Stepper:
    def __init__(
        self, trainer: TrainerContext, work: Work, key: KeyState, terms: str, target: int, settings: ReadSettings
    ) -> None:
        self.last_result: RoundResult | None = None
        self.is_late = False  # it has caught up with a run under way, and taken no step since
        self._trainer, self._work, self._replica, self._key = trainer, work, work.replica, key
        self._terms, self._target, self._settings = terms, target, settings
        self._journal = Journal()
        self._returning = False
        key.describe(payload := work.payload(()), trainer.compression.compressor(payload))  # refuses too large a model
        self._lineage = self._lineage_with(payload.exact)
        state_bytes = sum(t.nbytes for t in (*work.pending.values(), *work.replica.buffers.current().values()))
        self._largest_bytes = _LARGEST_SNAPSHOT_MODELS * state_bytes + _LARGEST_SNAPSHOT_EXTRA_BYTES
        dtypes = {parameter.dtype for parameter in work.replica.weights.parameters.values()}
        trainer.activity.source_dtypes[:] = sorted(SOURCE_DTYPES[dtype] for dtype in dtypes & SOURCE_DTYPES.keys())
        donor = DonorService(trainer.link, work, self._journal)
        self._errands, self._serving = donor.errands, background.run(donor.start())

    def stop(self) -> None:
        self._trainer.former_lineages.add(self._lineage)
        background.soon(self._serving.cancel)

    def publish(self, *, confirm: bool) -> pb.HeadStatus:
        self._errands.attend()
        trainer, history = self._trainer, self._replica.history
        if not history.step:  # the first forward pass may have sized some buffers
            self._update_lineage()
        training = pb.Training(serial=next(trainer.serials), lineage=self._lineage, history=history)
        training.accumulated, training.target_batch_size = self._work.samples, self._target
        training.returning = self._returning
        self._show_step()
        status = trainer.link.publish(training, OPTIMIZER_KEY, Deadline(trainer.timeout_seconds), confirm=confirm)
        self._work.expected_tables.update(status.tables)
        return status

    def sync(self) -> None:
        self.catch_up(returning=False)
        if self._join_rival():
            self.catch_up(returning=False)

    def begin(self, in_flight: ExitStack) -> tuple[Round, Payload]:
        """Offers this trainer's work for the next step, and waits for nobody. Closing `in_flight` withdraws it."""
        self._errands.attend()
        trainer, work = self._trainer, self._work
        if self._update_lineage():
            self.publish(confirm=False)
        with work.changing():
            step = work.propose(payload := work.contribution(), self._settings(work.replica))
        offer = pb.Offer(key=OPTIMIZER_KEY, weight=work.samples, terms=self._terms, step=step)
        round = in_flight.enter_context(Round(trainer, self._key, offer, Deadline(trainer.timeout_seconds)))
        return round.begin(payload), payload

    def finish(self, round: Round, payload: Payload) -> bool:
        """Waits for the mean and applies it. Returns false if the replica turns out not to be the run's."""
        result = round.wait()
        if round.plan.step.history.id != self._replica.history.id:  # applying it would give two states one id
            return False
        with self._work.changing():
            round.write(payload)
            self.last_result, self._returning, self.is_late = result, False, False
            return self._apply(CommittedStep(round.plan, round.means), payload)

    def take_step(self, *, after_catching_up: bool) -> None:
        """Takes part in the run's next step. A replica that had to catch up has nothing to give, and only receives."""
        while True:
            try:
                with ExitStack() as in_flight:
                    in_step = self.finish(*self.begin(in_flight))
            except Behind:
                history_id = self._replica.history.id
                self.catch_up(returning=True)
                if is_step_undone := self._replica.history.id == history_id:  # its mean reached nobody
                    self._key.unsettled = None
                if after_catching_up or is_step_undone:
                    continue
            except MismatchError:
                with suppress(MismatchError, PeerError):  # the leader's reason names the difference better
                    if self._join_rival():
                        continue
                raise
            except NonFiniteError as error:
                logger.warning("This trainer's work since the last step is dropped: %s", error)
                with self._work.changing():
                    self._work.forget()
                continue
            except NoWeight:
                logger.warning("No trainer had anything to contribute, so this step did not take place.")
            else:
                if not in_step:
                    self.catch_up(returning=True)
            return

    def catch_up(self, *, returning: bool) -> None:
        """With `returning`, the run is asked to wait for this trainer once it is close."""
        replica, retries = self._replica, Retries(self._trainer.timeout_seconds)
        had_work = bool(self._work.samples and replica.history.samples)
        while (status := self.publish(confirm=True)).donors:
            request = retries.next_request(status.donors)
            request.MergeFrom(pb.StateRequest(since=replica.history, head=status.head))
            try:
                self._fetch(request, returning=returning)
            except (ProtocolError, MismatchError) as error:
                retries.failed(request.donor, error)
                continue
            retries.succeeded()
            logger.info("Caught up from %r, to step %d.", request.donor.name, replica.history.step)
            if not returning and replica.history.samples >= request.head.samples:
                self.publish(confirm=True)
                break  # a run that does not wait would always be a little further
        if had_work and not self._work.samples:
            logger.warning(
                "The run went on without this trainer, so its gradients were stale and are dropped. "
                "If that keeps happening, raise `patience` or use smaller batches."
            )

    def _join_rival(self) -> bool:
        """Takes on the state and the late shapes of a lineage that has come further, if there is one."""

        def find() -> pb.Rival:
            rival = self.publish(confirm=True).rival
            return pb.Rival() if rival.lineage in self._trainer.former_lineages else rival  # it left those on purpose

        def check(rival: pb.Rival, snapshot: Tree) -> None:
            self._replica.check(snapshot)
            if self._lineage_with(snapshot["buffers"]) != rival.lineage:
                raise MismatchError(
                    f"This trainer, a {self._terms}, does not fit its run. The parameters match, so the run has "
                    "other buffers, or another target_batch_size, PowerSGD rank or reduction."
                )

        if (snapshot := fetch_snapshot(self._trainer, find, check, self._largest_bytes)) is None:
            return False
        with self._work.changing():
            self._take_in({"snapshot": snapshot})
        self.is_late = True
        return True

    def _lineage_with(self, buffers: Named) -> bytes:
        """A digest of all that trainers must agree on. Tables are left out, since each step names its own."""
        trainer, tensors = self._trainer, {**self._work.pending, **self._replica.buffers.statistics_among(buffers)}
        digest = digest_of([pb.TensorSpec(name=name, shape=tensor.shape) for name, tensor in tensors.items()])
        lineage = f"{digest.hex()} {trainer.compression.rank} {trainer.reduction} {self._terms}"
        return hashlib.blake2b(lineage.encode()).digest()[:16]

    def _update_lineage(self) -> bool:
        before, self._lineage = self._lineage, self._lineage_with(self._replica.buffers.current())
        return self._lineage != before

    def _apply(self, step: CommittedStep, mean: Payload) -> bool:
        shapes = self._replica.buffers.shapes
        try:
            in_step = self._work.apply(step, mean)
        except Exception:  # the inner optimizer has failed halfway, so this is no longer the run's state
            self._replica.disown_history()
            self._work.forget()
            self._journal.clear()
            raise
        if in_step and shapes == self._replica.buffers.shapes:  # only a snapshot can give others new shapes
            self._journal.append(step)
        else:
            self._journal.clear()
        self._show_step()
        return in_step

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
                    self._returning = returning
                    self.publish(confirm=False)
                    if not returning:
                        return
        if replica.history.samples < request.head.samples:  # its peer was given a step's mean, and it was not
            raise ProtocolError("it has not reached the head itself")

    def _take_in(self, document: dict[str, Any]) -> bool:
        work, compression = self._work, self._trainer.compression
        with checking():
            if "snapshot" in document:
                require_no_nan(document["snapshot"])
            else:
                step = CommittedStep.from_tree(document["step"], self._lengths_for)
        if "snapshot" in document:
            work.adopt(document["snapshot"])
            self._key.clear_errors()  # they are gradients of the history that it has left
            self._update_lineage()
            self._journal.clear()
            return True
        if step.plan.step.history.id != self._replica.history.id:
            return False
        work.forget()
        mean = work.payload(step.plan.step.tables)
        with torch.inference_mode():
            compression.compressor(mean).expand(step.means, mean)
        return self._apply(step, mean)

    def _lengths_for(self, step: pb.Step) -> list[int]:
        return self._trainer.compression.compressor(self._work.payload(step.tables)).lengths()

    def _show_step(self) -> None:
        activity, step = self._trainer.activity, self._replica.history.step
        if not activity.HasField("step") or activity.step != step:
            activity.step = step
            self._trainer.link.show(activity)
