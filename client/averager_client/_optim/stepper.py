"""Takes a replica through the run's steps, and back to the head whenever it falls behind."""

import asyncio
import hashlib
import logging
from collections import Counter
from contextlib import closing
from typing import Any

import torch

from averager.errors import Behind, MismatchError, NonFiniteError, NoWeight, ProtocolError
from averager.wire import pb
from averager_client._link import background
from averager_client._link.waiting import Deadline
from averager_client._optim.catch_up.donor import Donor
from averager_client._optim.catch_up.download import Download
from averager_client._optim.catch_up.journal import Journal, outcome_from_tree
from averager_client._optim.state.replica import Replica, require_sound
from averager_client._rounds.inputs import SOURCE_DTYPES
from averager_client._rounds.results import RoundResult
from averager_client._rounds.sequence import KeyRounds, Load, Outcome
from averager_client._rounds.trainer import OPTIMIZER_KEY, Trainer

logger = logging.getLogger("averager")

_LARGEST_SNAPSHOT_MODELS = 16  # no optimizer's state is anywhere near this many times its model
_LARGEST_SNAPSHOT_EXTRA_BYTES = 2**28


class Stepper:
    def __init__(self, trainer: Trainer, replica: Replica, sequence: KeyRounds, terms: str, target: int) -> None:
        self.last_result: RoundResult | None = None
        self.is_late = False  # it has caught up with a run under way, and taken no step since
        self._trainer = trainer
        self._replica = replica
        self._sequence = sequence
        self._terms = terms
        self._target = target
        self._journal = Journal()
        self._returning = False
        shapes = sequence.describe(replica.contribution())
        lineage = f"{shapes.hex()} {trainer.compression.rank} {trainer.reduction} {terms}"
        self._lineage = hashlib.blake2b(lineage.encode()).digest()[:16]
        state_bytes = sum(t.nbytes for t in (*replica.pending.values(), *replica.buffers.current.values()))
        self._largest_bytes = _LARGEST_SNAPSHOT_MODELS * state_bytes + _LARGEST_SNAPSHOT_EXTRA_BYTES
        dtypes = {parameter.dtype for parameter in replica.weights.parameters.values()}
        trainer.activity.source_dtypes[:] = sorted(SOURCE_DTYPES[dtype] for dtype in dtypes & SOURCE_DTYPES.keys())
        self._serving = background.run(self._start_serving())

    def stop(self) -> None:
        background.soon(self._serving.cancel)

    def publish(self, *, confirm: bool) -> pb.HeadStatus:
        trainer, replica = self._trainer, self._replica
        trainer.require_open()
        training = pb.Training(
            serial=next(trainer.serials),
            lineage=self._lineage,
            history=replica.history,
            accumulated=replica.samples,
            target_batch_size=self._target,
            returning=self._returning,
        )
        self._show_step()
        publishing = trainer.attachment.publish(training, confirm=confirm)
        return Deadline(trainer.timeout_seconds).run(publishing, self._reason)

    def take_step(self, *, after_catching_up: bool) -> None:
        """Takes part in the run's next step. A replica that had to catch up has nothing to give, and only receives."""
        while True:
            try:
                in_step = self._contribute()
            except Behind:
                self.catch_up(returning=True)
                if after_catching_up:
                    continue
            except NonFiniteError as error:
                logger.warning("This trainer's work since the last step is dropped: %s", error)
                with self._replica.changing():
                    self._replica.forget_own_work()
                continue
            except NoWeight:
                logger.warning("No trainer had anything to contribute, so this step did not take place.")
            else:
                if not in_step:
                    self.catch_up(returning=True)
            return

    def catch_up(self, *, returning: bool) -> None:
        """With `returning`, the run is asked to wait for this trainer once it is close."""
        replica, failures = self._replica, Counter[str]()
        deadline, had_work = Deadline(self._trainer.timeout_seconds), bool(replica.samples and replica.history.samples)
        while (tally := self.publish(confirm=True)).donors:
            donor = min(tally.donors, key=lambda donor: failures[donor.trainer])
            # A peer that the leader can dial may still be out of this one's reach.
            wish = pb.StateRequest(
                donor=donor, since=replica.history, head=tally.head, via_leader=failures[donor.trainer] % 2 == 1
            )
            try:
                self._fetch(wish, returning=returning)
            except ProtocolError as error:
                failures[donor.trainer] += 1
                self._pause_after(f"catching up from {donor.name!r} failed: {error}", failures.total(), deadline)
                continue
            logger.info("Caught up from %r, to step %d.", donor.name, replica.history.step)
            if not returning and replica.history.samples >= wish.head.samples:
                self.publish(confirm=True)
                break  # a run that does not wait would always be a little further
        if had_work and not replica.samples:
            logger.warning(
                "The run went on without this trainer, so its gradients were stale and are dropped. "
                "If that keeps happening, raise `patience` or use smaller batches."
            )

    def _contribute(self) -> bool:
        trainer, replica = self._trainer, self._replica
        with replica.changing():
            load = replica.contribution()
            offer = pb.Offer(key=OPTIMIZER_KEY, weight=replica.samples, terms=self._terms, step=replica.propose(load))
        arrival = trainer.run(self._sequence, trainer.call(offer, Deadline(trainer.timeout_seconds)), load)
        with replica.changing():
            arrival.write(load)
            self.last_result, self._returning, self.is_late = arrival.result, False, False
            return self._apply(arrival.outcome, load)

    def _apply(self, outcome: Outcome, load: Load) -> bool:
        replica = self._replica
        try:
            in_step = replica.apply(outcome.plan, load)
        except Exception:  # the inner optimizer has failed halfway, so this is no longer the run's state
            replica.disown_history()
            replica.forget_own_work()
            self._journal.clear()
            raise
        if in_step:
            self._journal.append(outcome)
        else:
            self._journal.clear()
        self._show_step()
        return in_step

    def _fetch(self, wish: pb.StateRequest, *, returning: bool) -> None:
        replica = self._replica
        with closing(Download(self._trainer, wish, self._largest_bytes)) as download:
            for document in download.documents():
                with replica.changing():
                    if not self._take_in(document):
                        raise ProtocolError("its steps do not fit this trainer's weights")
                self.is_late = replica.history.step > 0
                if replica.history.samples >= wish.head.samples:
                    # Not only at the answer's end, which never comes if the run steps faster than this one replays.
                    self._returning = returning
                    self.publish(confirm=False)
                    if not returning:
                        return

    def _take_in(self, document: dict[str, Any]) -> bool:
        replica = self._replica
        try:
            if "snapshot" in document:
                replica.check(document["snapshot"])
                require_sound(document["snapshot"])
            else:
                outcome = outcome_from_tree(document["step"])
                outcome.require_fit(replica.contribution(), self._trainer.compression.rank)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, MismatchError) as error:
            raise ProtocolError(f"a document is malformed: {type(error).__name__}: {error}") from None
        if "snapshot" in document:
            replica.restore(document["snapshot"])
            self._journal.clear()
            return True
        if outcome.plan.step.history.id != replica.history.id:
            return False
        replica.forget_own_work()
        load = replica.contribution()
        with torch.inference_mode():
            outcome.write(load, self._trainer.compression.rank)
        return self._apply(outcome, load)

    def _pause_after(self, reason: str, failures: int, deadline: Deadline) -> None:
        if failures.bit_count() == 1:  # ever more seldom
            logger.warning("Trying again, after %s.", reason)
        if deadline.elapsed_seconds >= deadline.seconds and failures > 1:
            raise deadline.expired(reason)
        background.run(asyncio.sleep(min(0.02 * 2 ** min(failures, 6), 1.0)))

    def _show_step(self) -> None:
        activity, step = self._trainer.activity, self._replica.history.step
        if not activity.HasField("step") or activity.step != step:
            activity.step = step
            self._trainer.show_activity()

    def _reason(self) -> str:
        return background.run(self._trainer.attachment.reason(OPTIMIZER_KEY))

    async def _start_serving(self) -> asyncio.Task[None]:
        return self._trainer.tasks.spawn(Donor(self._trainer, self._replica, self._journal).serve())
