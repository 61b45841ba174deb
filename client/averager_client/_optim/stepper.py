"""Takes a replica through the run's steps, and back to the head whenever it falls behind.

At most one step is in flight, from `begin` until `finish`. Its payload is `work.pending`, which must not change.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress

from averager.compression.compressors.base import Payload
from averager.errors import Behind, MismatchError, NonFiniteError, NoWeight, PeerError
from averager.replica.replica import Replica, Tree
from averager.replica.steps import CommittedStep
from averager.wire import pb
from averager_client._link import background
from averager_client._link.waiting import Deadline
from averager_client._optim.advertiser import Advertiser
from averager_client._optim.catch_up.catch_up import CatchUp
from averager_client._optim.catch_up.donor import DonorService
from averager_client._optim.handover import wait_for_keeper
from averager_client._optim.losses import Losses, Rescue
from averager_client._optim.recorder import Recorder
from averager_client._optim.work import Work
from averager_client._rounds.context import OPTIMIZER_KEY, TrainerContext
from averager_client._rounds.inputs import SOURCE_DTYPES
from averager_client._rounds.keys import KeyState
from averager_client._rounds.results import RoundResult
from averager_client._rounds.round import Round

logger = logging.getLogger("averager")

ReadSettings = Callable[[Replica], Tree]


class Stepper:
    def __init__(
        self,
        trainer: TrainerContext,
        work: Work,
        key: KeyState,
        terms: str,
        constants: pb.Training,
        settings: ReadSettings,
        rescue: Rescue,
    ) -> None:
        self.last_result: RoundResult | None = None
        self._trainer, self._work, self._replica, self._key = trainer, work, work.replica, key
        self._settings = settings
        key.describe(payload := work.payload(()), trainer.compression.compressor(payload))  # refuses too large a model
        self._losses, self._recorder = Losses(trainer.link.trainer.run, work.replica, rescue), Recorder(work, key)
        self._advertiser = Advertiser(trainer, work, terms, constants, self._losses)
        self.catch_up = CatchUp(trainer, work, self._advertiser, self._recorder, self._losses)
        dtypes = {parameter.dtype for parameter in work.replica.weights.parameters.values()}
        trainer.activity.source_dtypes[:] = sorted(SOURCE_DTYPES[dtype] for dtype in dtypes & SOURCE_DTYPES.keys())
        self._donor = DonorService(trainer.link, work, self._recorder.journal, self.annotated)
        self._errands = self._donor.errands
        background.run(self._donor.start())

    def annotated(self, snapshot: Tree) -> Tree:
        """With what keepers need. Its lineage is not the advertised one while a buffer is getting a late shape."""
        lineage = self._advertiser.lineage_with(self._replica.buffers.statistics(snapshot["buffers"]))
        return snapshot | self._work.notes_for_keepers() | {"lineage": lineage.hex()}

    def stop(self) -> None:
        self._trainer.former_lineages.add(self._advertiser.lineage)
        background.run(self._donor.stop())

    def hand_over(self) -> None:
        """For a trainer that is about to leave."""
        link, step = self._trainer.link, self._replica.history.step
        if step and self._advertiser.has_met_keeper and not link.is_closed:
            link.pause(True)
            wait_for_keeper(
                lambda deadline: self.publish(confirm=True, deadline=deadline), lambda: self._donor.is_answering, step
            )

    def publish(self, *, confirm: bool, deadline: Deadline | None = None) -> pb.HeadStatus:
        self._errands.run_pending()
        return self._advertiser.publish(confirm=confirm, deadline=deadline)

    def sync(self) -> None:
        self._errands.run_pending()
        self.catch_up.to_head(returning=False)
        if self.catch_up.to_other_lineage():
            self.catch_up.to_head(returning=False)

    def begin(self, in_flight: ExitStack) -> tuple[Round, Payload]:
        """Offers this trainer's work for the next step, and waits for nobody. Closing `in_flight` withdraws it."""
        self._errands.run_pending()
        trainer, work = self._trainer, self._work
        if self._advertiser.update_lineage():
            self.publish(confirm=False)
        with work.changing():
            step = work.propose(payload := work.contribution(), self._settings(work.replica))
        offer = pb.Offer(key=OPTIMIZER_KEY, weight=work.samples, terms=self._advertiser.terms, step=step)
        round = in_flight.enter_context(Round(trainer, self._key, offer, Deadline(trainer.timeout_seconds)))
        return round.begin(payload), payload

    def finish(self, round: Round, payload: Payload) -> bool:
        """Waits for the mean and applies it. Returns false if the replica turns out not to be the run's."""
        result = round.wait()
        if round.plan.step.history.id != self._replica.history.id:  # applying it would give two states one id
            return False
        self._losses.on_furthest(round.plan.step.furthest, self._replica.history)
        self._advertiser.has_met_keeper |= any(contribution.is_keeper for contribution in round.plan.contributions)
        with self._work.changing():
            round.write(payload)
            self.last_result, self._advertiser.returning, self.catch_up.is_late = result, False, False
            is_in_step = self._recorder.apply(CommittedStep(round.plan, round.means), payload)
            self._advertiser.show_step()
        return is_in_step

    def take_step(self, *, after_catching_up: bool) -> None:
        """Takes part in the run's next step. A replica that had to catch up has nothing to give, and only receives."""
        while True:
            try:
                with ExitStack() as in_flight:
                    is_in_step = self.finish(*self.begin(in_flight))
            except Behind:
                history_id = self._replica.history.id
                self.catch_up.to_head(returning=True)
                # Then its offer only lacked a table, or its mean reached nobody.
                if is_still_at_head := self._replica.history.id == history_id:
                    self._key.unsettled = None
                if after_catching_up or is_still_at_head:
                    continue
            except MismatchError:
                with suppress(MismatchError, PeerError):  # the leader's reason names the difference better
                    if self.catch_up.to_other_lineage():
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
                if not is_in_step:
                    self.catch_up.to_head(returning=True)
            return
