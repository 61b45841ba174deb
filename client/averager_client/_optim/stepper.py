"""Takes a replica through the run's steps, and back to the head whenever it falls behind.

At most one step is in flight, from `begin` until `finish` or, with overlap, until it has landed. Its payload is in
`work.pending`, which must not change. Nothing is advertised meanwhile, since the peer may be a step further already.
"""

import functools
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress

from averager.compression.compressors.base import Payload, shapes_of
from averager.errors import AveragerError, Behind, MismatchError, NonFiniteError, NoWeight, PeerError, RunEnded
from averager.replica.replica import Replica, Tree
from averager.replica.steps import CommittedStep
from averager.wire import pb
from averager_client._link import background
from averager_client._link.waiting import Deadline
from averager_client._optim.advertiser import Advertiser
from averager_client._optim.catch_up.catch_up import CatchUp
from averager_client._optim.catch_up.donor import DonorService
from averager_client._optim.flight import Flight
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
        *,
        overlaps: bool,
    ) -> None:
        self.last_result: RoundResult | None = None
        self._trainer, self._work, self._replica, self._key = trainer, work, work.replica, key
        self._settings, self.overlaps, key.whole = settings, overlaps, shapes_of(work.pending)
        if trainer.compression.is_sparse:
            work.sparse_errors = lambda: key.state.errors if key.state else {}
        self._flight: Flight | None = None
        self._steps_after_catching_up = False  # as the step in flight was asked to
        whole = Payload(work.pending, work.payload(0, ()).exact)
        key.describe(whole, trainer.compression.compressor(whole))  # refuses too large a model
        self._losses = Losses(trainer.link.trainer.run, work.replica, rescue)
        self._recorder = Recorder(work, key, trainer.link.trainer.id)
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
        self.call_off()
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
        self._steps_after_catching_up = False
        self._errands.run_pending()
        while self._flight:
            if not self._flight.wait_unless_alone():
                return  # it is at the head, or its offer would have been refused
            with suppress(RunEnded):  # which the next step is told again
                self.land(wait=False)
        self.catch_up.to_head(returning=False)
        if self.catch_up.to_other_lineage():
            self.catch_up.to_head(returning=False)

    def take_step(self, *, after_catching_up: bool) -> None:
        """Takes part in the run's next step or, with overlap, sets it off.

        Without `after_catching_up`, a replica that turns out to be behind only catches up.
        """
        self._steps_after_catching_up = after_catching_up
        while self._must_offer_again(self._set_off if self.overlaps else self._step_now):
            pass

    def land(self, *, wait: bool) -> bool:
        """Applies the step in flight if it has arrived, or once it has. Returns whether none is in flight now."""
        self._errands.run_pending()
        while (flight := self._flight) and (wait or flight.has_ended):
            flight.wait()
            self._flight = None
            if self._must_offer_again(functools.partial(self._apply_flight, flight)):
                self.take_step(after_catching_up=self._steps_after_catching_up)
        return self._flight is None

    def land_before_leaving(self, *, wait: bool, apply: bool) -> None:
        """The others may count on the step in flight."""
        try:
            with suppress(AveragerError):
                if self._flight and wait:
                    self._flight.wait_unless_alone()
        finally:
            flight = self.call_off()
        try:
            if flight and apply:
                self._apply_flight(flight)
        except AveragerError as error:
            logger.info("This trainer leaves without the step that was on its way. %s", error)

    def begin(self, in_flight: ExitStack) -> tuple[Round, Payload]:
        """Offers this trainer's work for the next step, and waits for nobody. Closing `in_flight` withdraws it."""
        round, payload = self._prepare(Deadline(self._trainer.timeout_seconds))
        return in_flight.enter_context(round).begin(payload), payload

    def finish(self, round: Round, payload: Payload) -> bool:
        """Waits for the mean and applies it. Returns false if the replica turns out not to be the run's."""
        with self._trainer.waits:
            result = round.wait()
        return self._apply(round, payload, result)

    def _step_now(self) -> bool:
        with ExitStack() as in_flight:
            return self.finish(*self.begin(in_flight))

    def _set_off(self) -> bool:
        if self._key.state:
            self._key.state.leave_confined_devices()
        round, payload = self._prepare(Deadline(math.inf, is_quiet=True))
        with background.uninterrupted():
            self._flight = Flight(self._trainer, round, payload, self._offer_to_others)
        return True

    def _prepare(self, deadline: Deadline) -> tuple[Round, Payload]:
        self._errands.run_pending()
        trainer, work, recorder = self._trainer, self._work, self._recorder
        if recorder.unanswered and recorder.unanswered.was_counted(Deadline(trainer.timeout_seconds)):
            raise Behind("a step holds its last offer")
        if self._advertiser.update_lineage():
            self.publish(confirm=False)
        with work.changing():
            step = work.propose(payload := work.contribution(), self._settings(work.replica))
            offer = pb.Offer(key=OPTIMIZER_KEY, weight=work.samples, terms=self._advertiser.terms, step=step)
            round = Round(trainer, self._key, offer, deadline)
            work.set_aside()
            recorder.unanswered = round if work.is_carried_over else None
        return round, payload

    def _offer_to_others(self, round: Round) -> None:
        """The leader names this trainer as a donor from now on, however long its loop takes to apply the step."""
        with self._work.changed:
            if round.plan.step.history.id == self._replica.history.id:
                self._recorder.journal.arrived = CommittedStep(round.plan, round.means)
                self._work.changed.notify_all()

    def call_off(self) -> Flight | None:
        flight, self._flight = self._flight, None
        if flight:
            flight.call_off()
        return flight

    def _apply_flight(self, flight: Flight) -> bool:
        return self._apply(flight.round, flight.payload, flight.result())

    def _apply(self, round: Round, payload: Payload, result: RoundResult) -> bool:
        if round.plan.step.history.id != self._replica.history.id:  # applying it would give two states one id
            return False
        self._losses.on_furthest(round.plan.step.furthest, self._replica.history)
        self._advertiser.has_met_keeper |= any(contribution.is_keeper for contribution in round.plan.contributions)
        with self._work.changing():
            self.last_result, self._advertiser.returning, self.catch_up.is_late = result, False, False
            is_in_step = self._recorder.finish(round, payload)
            self._advertiser.show_step()
        return is_in_step

    def _must_offer_again(self, attempt: Callable[[], bool]) -> bool:
        """Makes an attempt, which returns as `finish` does, and puts right what it can."""
        try:
            is_in_step = attempt()
        except Behind:
            history_id = self._replica.history.id
            self.catch_up.to_head(returning=True)
            # Then its offer only lacked a table, or its mean reached nobody.
            if is_still_at_head := self._replica.history.id == history_id:
                self._key.unsettled = self._recorder.unanswered = None
            return self._steps_after_catching_up or is_still_at_head
        except MismatchError:
            with suppress(MismatchError, PeerError):  # the leader's reason names the difference better
                if self.catch_up.to_other_lineage():
                    return True
            raise
        except NonFiniteError as error:
            logger.warning("This trainer's work since the last step is dropped: %s", error)
            with self._work.changing():
                self._work.forget()
                self._recorder.unanswered = None
            return True
        except NoWeight:
            logger.warning("No trainer had anything to contribute, so this step did not take place.")
            self._work.pass_over()
            return False
        if not is_in_step:
            self.catch_up.to_head(returning=True)
        return False
