"""When the next round of one run's key starts and with whom, or else what it waits for.

- A key has at most one open attempt.
- A round starts once `min_trainers` are ready, and either nobody else is expected or `patience` has passed.
- An optimizer's step without any weight ends at that same moment, without a round.
- A later phase admits only trainers that received the same mean in the phase before. It too waits `patience` for them.
- A run that is paused or stopped starts no attempt.
- Every offer that waits is told why. A new leader can do without all that is remembered here.

Each `_plan…` method starts an attempt and returns None, or returns the reason why it cannot.
"""

from collections.abc import Iterable
from statistics import mode

from averager import limits
from averager.swarm.links.penalties import Penalties
from averager.swarm.membership.runs import Run, TrainerEntry
from averager.swarm.planning.attempts import Attempt, Attempts
from averager.swarm.planning.attendance import Attendance
from averager.swarm.planning.countdowns import Countdowns
from averager.swarm.planning.heads import must_offer_again
from averager.swarm.planning.mismatch import Mismatches, Signature, group_by_shapes, signature
from averager.swarm.planning.plan_builder import PlanBuilder
from averager.swarm.planning.readiness import Readiness, names_of
from averager.swarm.planning.statistics import Statistics
from averager.swarm.planning.steering import stop_reason, why_halted
from averager.swarm.state import NodeState
from averager.text import list_names, quoted
from averager.wire import pb
from averager.wire.features import lack_of, needed_by
from averager.wire.phases import is_first

_VOTE_SECONDS = 2.0  # how long a mismatch waits for the other trainers to show which side is the odd one
_CROWD, _HEARTBEATS_A_CROWD = 8, 0.25  # each so many trainers delay the explanations of a wait by this much


class Scheduler:
    def __init__(
        self,
        state: NodeState,
        attempts: Attempts,
        penalties: Penalties,
        builder: PlanBuilder,
        mismatches: Mismatches,
        statistics: Statistics,
        key: str,
    ) -> None:
        self._clock, self._outbox, self._peers, self._ledger = state.clock, state.outbox, state.peers, state.ledger
        self._attempts, self._penalties, self._builder = attempts, penalties, builder
        self._mismatches, self._statistics, self._key = mismatches, statistics, key
        self._attendance = Attendance()
        self._last_round = self._last_size = 0  # the last round's number, and how many trainers it had
        self._last_signature: Signature | None = None
        self._updated_at = 0.0
        self.reset_timers()

    def reset_timers(self) -> None:
        self._countdowns = Countdowns(self._clock)
        self._quorum_at: float | None = None
        self._mismatch_at: float | None = None
        self._explain_at: float | None = None
        self._awaited: list[str] = []  # the trainers that the last update waited for
        self.explained: dict[tuple[str, int], str] = {}  # by trainer and serial

    def update(self, run: Run, attempt: Attempt | None, all_runs: Iterable[str]) -> None:
        now, key = self._clock.now, self._key
        for entry in run.entries:
            if (offer := entry.offers.get(key)) and offer.awaits_basis and self._ledger.has_basis_of(offer):
                offer.state = pb.OFFER_STATE_READY  # as its peer will say, once it has the verdict
            if offer and offer.state == pb.OFFER_STATE_READY:
                self._ledger.drop_impossible(offer)
            self._last_round = max(self._last_round, self._ledger.last_round(entry.id, key))
        self._statistics.awaited(run.name, self._awaited, now - self._updated_at)
        self._awaited, self._updated_at = [], now
        self._countdowns.begin_update()
        who = Readiness(run, key, limits.after(self._last_round), self._attendance, self._penalties)
        if reason := self._watch(who, attempt) if attempt else self._plan(who, all_runs):
            self._explain(who, reason)
        else:
            self.reset_timers()

    def _watch(self, who: Readiness, attempt: Attempt) -> str:
        plan = attempt.plan

        def can_spare(peer: str) -> bool:
            rest = [c for c in plan.contributions if c.peer != peer and not c.is_keeper]
            return len(rest) >= who.min_trainers and any(contribution.weight for contribution in rest)

        unstaged = self._attempts.unstaged(attempt)
        self._attempts.abort_for_straggler(attempt, who.run.patience_seconds, can_spare)
        if names := list_names(c.name for c in plan.contributions if c.peer in unstaged):
            return f"round {plan.round} is under way, and its mean has not reached {names}"
        return f"round {plan.round} is staged, and the new leader is waiting to hear from its other peers"

    def _plan(self, who: Readiness, all_runs: Iterable[str]) -> str | None:
        if (busy := who.in_state(pb.OFFER_STATE_PREPARING)) and (reason := self._await_next_phase(who, busy)):
            return reason
        if busy := who.in_state(pb.OFFER_STATE_PLANNED):
            return f"the last attempt's verdict is on its way to {names_of(busy)}"
        for entry, offer in list(who.offers.items()):
            if (needed := needed_by(offer)) and (reason := self._why_unsupported(needed, who.run)):
                self._refuse(who, [entry], pb.FAULT_PEER, reason)
            elif who.is_step and offer.state == pb.OFFER_STATE_READY and not who.run.hold:
                if refusal := entry.step_refusal:
                    self._refuse(who, [entry], refusal.fault, refusal.reason)
                elif self._is_stale(entry, offer):
                    self._refuse(who, [entry], pb.FAULT_BEHIND, "the run has moved on")
            elif not who.is_step and who.run.controls.state == pb.RUN_STATE_STOPPED:
                self._refuse(who, [entry], pb.FAULT_RUN_ENDED, stop_reason(who.run))
        if reason := why_halted(who.run):
            return reason
        if who.is_step and who.run.hold:
            return who.run.hold
        offering = who.in_state(pb.OFFER_STATE_READY)
        if later := [entry for entry in offering if not is_first(who.offers[entry].phase)]:
            return self._plan_later_phase(who, later)

        ready = [entry for entry in offering if entry.id not in who.suspended]
        if len(groups := group_by_shapes(self._ledger, ready, self._key)) > 1:
            return self._refuse_mismatched(who, groups)
        self._mismatch_at = None
        if veterans := self._veterans_to_hear(who, ready):
            return f"these tensors differ from the last round's, so {names_of(veterans)} must say which hold"
        # These have skipped this round, and may be waiting on another key for the ready ones. They count as present.
        moved_on = [entry for entry in who.in_state(pb.OFFER_STATE_SKIPPING) if who.waits_elsewhere(entry)]
        if not ready or len(ready) + len(moved_on) < who.min_trainers:
            self._quorum_at = None
            self._refuse_lost(who, ready)
            self._awaited = [entry.id for entry in who.run.entries if entry not in who.offers]
            return who.why_too_few(ready, len(self._peers.roster), all_runs)
        return self._plan_when_due(who, ready) if self._has_weight(ready) else self._no_weight(who, ready, moved_on)

    def _plan_when_due(self, who: Readiness, ready: list[TrainerEntry]) -> str | None:
        run, patience = who.run, who.run.patience_seconds
        if self._quorum_at is None:
            self._quorum_at = self._clock.now
        aborted = self._attempts.aborted(run.name, self._key, who.round)
        missing = [] if aborted else who.missing()  # a retry has waited already
        ready = self._without_timed_out(who, ready, aborted) if aborted else ready
        if missing and not self._clock.reached(self._quorum_at + patience):
            return self._await(who, missing)
        if reason := self._plan_with(who, ready):
            return reason

        self._last_size, self._last_signature = len(ready), signature(who.offers[ready[0]])
        self._attendance.keep_only({entry.id for entry in run.entries})
        for entry in ready:
            if who.offers[entry].weight or not who.is_step:  # a late optimizer comes back with weight 0
                self._attendance.attended(entry.id, who.round)
        if missing:
            self._go_without(who, missing, patience)
        self._refuse(who, who.in_state(pb.OFFER_STATE_SKIPPING), pb.FAULT_SKIPPED, "")
        return None

    def _await_next_phase(self, who: Readiness, busy: list[TrainerEntry]) -> str | None:
        """Why the round waits for those that compute its next phase, or None once it has given up on them."""
        ready = [entry for entry in who.in_state(pb.OFFER_STATE_READY) if entry.id not in who.suspended]
        if len(ready) < who.min_trainers or not (who.is_step or self._has_weight(ready)):
            return f"the round's next phase is being computed by {names_of(busy)}"
        seconds = max(who.run.patience_seconds, self._clock.heartbeat_seconds)  # even the quickest need a moment
        if not self._countdowns.has_run_out("phase", seconds):
            self._awaited = [entry.id for entry in busy]
            return f"waiting up to {seconds:g} s for {names_of(busy)} to compute the round's next phase"
        self._go_without(who, busy, seconds)
        self._refuse(who, busy, pb.FAULT_START_AGAIN, "the round went on without this trainer")
        return None

    def _plan_later_phase(self, who: Readiness, entries: list[TrainerEntry]) -> str | None:
        able = [entry for entry in entries if entry.id not in who.suspended]
        current = [e for e in able if self._ledger.last_round(e.id, self._key, is_partial=True) >= who.round]
        basis = mode(who.offers[entry].basis for entry in current) if current else ""
        alike = [entry for entry in current if who.offers[entry].basis == basis]
        group = next(iter(group_by_shapes(self._ledger, alike, self._key)), [])
        needed = min(self._last_size or who.min_trainers, who.min_trainers)  # some may have skipped the first phase
        if len(group) >= needed and self._has_weight(group):
            return self._plan_with(who, group)
        self._refuse(who, entries, pb.FAULT_START_AGAIN, "too few trainers of the first phase are left")
        return "starting again from the first phase"

    def _plan_with(self, who: Readiness, entries: list[TrainerEntry]) -> str | None:
        if (built := self._builder.build(who.run, entries, self._key, who.round)) is None:
            return "no peer that every trainer can reach is free to reduce"
        self._attempts.start(*built, [who.offers[entry] for entry in entries])
        return None

    def _await(self, who: Readiness, missing: list[TrainerEntry]) -> str:
        self._awaited = [entry.id for entry in missing]
        return f"waiting up to {who.run.patience_seconds:g} s for {names_of(missing)} to call {who.awaited_call}"

    def _go_without(self, who: Readiness, late: list[TrainerEntry], seconds: float) -> None:
        for entry in late:
            self._attendance.missed(entry.id)
        absence = f"{names_of(late)}, not ready after {seconds:g} s"
        self._outbox.record_failure(f"Round {who.round} of run {quoted(who.run.name)} goes without {absence}")

    def _is_stale(self, entry: TrainerEntry, offer: pb.Offer) -> bool:
        """An optimizer that lost a step's mean can replay it or, if nobody has it, offer its work anew."""
        return must_offer_again(entry) or self._ledger.has_counted(entry.id, self._key, offer.serial)

    def _has_weight(self, entries: list[TrainerEntry]) -> bool:
        return any(self._builder.weight(entry.offers[self._key]) for entry in entries)

    def _why_unsupported(self, needed: set[str], run: Run) -> str | None:
        """Any trainer of the run may be in the round, and it and its peer would then be sent the plan."""
        fellows = (lack_of(needed, entry.trainer) or lack_of(needed, entry.host.info) for entry in run.entries)
        return lack_of(needed, self._peers.me) or next(filter(None, fellows), None)

    def _veterans_to_hear(self, who: Readiness, ready: list[TrainerEntry]) -> list[TrainerEntry]:
        """Newcomers with another model must not take a run over while its trainers are busy."""
        if not ready or self._last_signature in (None, signature(who.offers[ready[0]])):
            return []
        veterans = [entry for entry in who.run.entries if self._ledger.last_round(entry.id, self._key)]
        # A step's tensors change with its fragment, and the lineage vouches for them.
        alike = {entry.trainer.training.lineage for entry in ready if who.offers[entry].step.fragments}
        return [] if any(entry in ready or entry.trainer.training.lineage in alike for entry in veterans) else veterans

    def _without_timed_out(self, who: Readiness, ready: list[TrainerEntry], aborted: pb.Plan) -> list[TrainerEntry]:
        """A trainer whose timeout is shorter than a round would otherwise abort every attempt at it."""
        serials = {contribution.trainer: contribution.serial for contribution in aborted.contributions}
        rest = [entry for entry in ready if serials.get(entry.id) in (None, who.offers[entry].serial)]
        return rest if len(rest) >= who.min_trainers and self._has_weight(rest) else ready

    def _refuse_lost(self, who: Readiness, ready: list[TrainerEntry]) -> bool:
        """Ends calls whose contribution has been counted, if no further round can come to answer them."""
        lost = [entry for entry in ready if who.offers[entry].weight and not self._has_weight([entry])]
        others = who.others_than(ready)
        if not lost or len(who.run.entries) < who.min_trainers or not all(self._is_stuck(who, e) for e in others):
            return False
        if others and not self._countdowns.has_run_out("lost", who.run.patience_seconds):
            return False  # the call that they wait for may be about to come
        reason = "This contribution was counted in a round whose mean was lost on its way here."
        self._refuse(who, lost, pb.FAULT_PEER, reason)
        return True

    def _is_stuck(self, who: Readiness, entry: TrainerEntry) -> bool:
        """Whether it waits on other keys, none of which can have a round with the offers that it has now."""

        def can_start(key: str) -> bool:
            offers = [other.offers[key] for other in who.run.entries if key in other.offers]
            return len(offers) >= who.min_trainers and any(map(self._builder.weight, offers))

        return who.waits_elsewhere(entry) and not any(can_start(key) for key in entry.offers if key != self._key)

    def _refuse_mismatched(self, who: Readiness, groups: list[list[TrainerEntry]]) -> str:
        if self._mismatch_at is None:
            self._mismatch_at = self._clock.now
        if not who.missing() or self._clock.reached(self._mismatch_at + _VOTE_SECONDS):
            for odd in groups[1]:
                if reason := self._mismatches.explain(groups[0][0], odd, self._key):
                    self._refuse(who, [odd], pb.FAULT_MISMATCH, reason)
                    self._attendance.missed(odd.id)
        return f"the tensors of {names_of(groups[1])} do not match those of {names_of(groups[0])}"

    def _no_weight(self, who: Readiness, ready: list[TrainerEntry], moved_on: list[TrainerEntry]) -> str:
        """An optimizer goes on to its next batch. For `average` this is an error, so it waits while weight can come."""
        self._quorum_at = None
        if self._refuse_lost(who, ready):
            return "a contribution was already counted"
        if who.is_step:
            if (missing := who.missing()) and not self._countdowns.has_run_out("weight", who.run.patience_seconds):
                return self._await(who, missing)
        elif others := who.others_than(ready + moved_on):
            return f"every ready trainer has weight 0, so the round waits for another: {who.why_idle(others)}"
        reason = f"Every trainer of run {quoted(who.run.name)} gave weight 0, so there is no mean. One must give more."
        self._refuse(who, ready, pb.FAULT_NO_WEIGHT, reason)
        return reason

    def _refuse(self, who: Readiness, entries: list[TrainerEntry], fault: pb.Fault.ValueType, reason: str) -> None:
        for entry in entries:
            entry.refuse(self._key, fault, reason)
            del who.offers[entry]
            self._clock.wake_in(0)  # the others may be free to start now

    def _explain(self, who: Readiness, reason: str) -> None:
        """Sends changed reasons after a short delay, so that quick rounds send none. It is longer in a large run."""
        clock, crowd = self._clock, min(len(who.run.entries) // _CROWD * _HEARTBEATS_A_CROWD, 2)
        if self._explain_at is None:
            self._explain_at = clock.now + clock.heartbeat_seconds * max(1 / 20, crowd)
        waiting = {(entry.id, offer.serial): entry for entry, offer in who.offers.items()}
        reasons = {offer: who.suspended.get(entry.id, reason) for offer, entry in waiting.items()}
        if reasons == self.explained or not clock.reached(self._explain_at):
            return
        for offer, entry in waiting.items():
            if self.explained.get(offer) != reasons[offer]:
                entry.host.send(pb.Order(waiting=pb.Waiting(trainer=entry.id, key=self._key, reason=reasons[offer])))
        self.explained, self._explain_at = reasons, clock.now + clock.heartbeat_seconds * max(1 / 5, crowd)
