"""When a sequence's next round starts and with whom, or else what it waits for, in words."""

from dataclasses import dataclass

from averager.swarm.links.penalties import Penalties
from averager.swarm.membership.runs import Entry, Run
from averager.swarm.planning.attempts import Attempt, Attempts
from averager.swarm.planning.mismatch import Mismatches, group_by_shapes, signature
from averager.swarm.planning.plan_builder import Drafter
from averager.swarm.planning.readiness import KeyRecord, Roll, names_of
from averager.swarm.planning.statistics import Statistics
from averager.swarm.state.peers import View
from averager.text import list_names
from averager.wire import pb

_VOTE_SECONDS = 2.0  # how long a mismatch waits for the other trainers to show which side is the odd one


@dataclass(frozen=True, slots=True)
class Tools:
    view: View
    attempts: Attempts
    penalties: Penalties
    drafter: Drafter
    mismatches: Mismatches
    statistics: Statistics


class Review:
    """One look at one sequence. Each `_plan…` method starts an attempt, or returns why it cannot."""

    def __init__(self, tools: Tools, run: Run, key: str, sequence: KeyRecord, all_runs: list[str]) -> None:
        self._tools, self._view = tools, tools.view
        self._run, self._key, self._sequence, self._all_runs = run, key, sequence, all_runs
        self._roll = Roll(tools.view, tools.penalties, run, key, sequence)
        self._min_trainers, self._round = run.min_trainers, self._roll.round

    def decide(self, attempt: Attempt | None) -> None:
        sequence, now = self._sequence, self._view.now
        self._tools.statistics.awaited(self._run.name, sequence.awaited, now - sequence.reviewed_at)
        sequence.awaited, sequence.reviewed_at = [], now
        reason = self._plan() if attempt is None else self._watch(attempt)
        if reason is None:
            sequence.restart_clocks()
        else:
            self._explain(reason)

    def _watch(self, attempt: Attempt) -> str:
        attempts, plan = self._tools.attempts, attempt.plan

        def can_spare(peer: str) -> bool:
            rest = [contribution for contribution in plan.contributions if contribution.peer != peer]
            return len(rest) >= self._min_trainers and any(contribution.weight for contribution in rest)

        unstaged = attempts.unstaged(attempt)
        attempts.cut_short_crawl(attempt, self._run.patience_seconds, can_spare)
        names = list_names(contribution.name for contribution in plan.contributions if contribution.peer in unstaged)
        if not names:
            return f"round {plan.round} is staged, and the new leader is waiting to hear from its other peers"
        return f"round {plan.round} is under way, and its mean has not reached {names}"

    def _plan(self) -> str | None:
        if busy := self._roll.in_state(pb.OFFER_STATE_PREPARING):
            return f"PowerSGD's second factors are being computed by {names_of(busy)}"
        if busy := self._roll.in_state(pb.OFFER_STATE_PLANNED):
            return f"the last attempt's verdict is on its way to {names_of(busy)}"
        if self._roll.is_step:
            behind = [entry for entry in self._roll.in_state(pb.OFFER_STATE_READY) if not entry.at_head]
            self._refuse(behind, pb.FAULT_BEHIND, "the run has moved on")
        offering = self._roll.in_state(pb.OFFER_STATE_READY)
        ready = [entry for entry in offering if entry.id not in self._roll.benched]
        if second := [entry for entry in offering if entry.offers[self._key].phase == pb.PHASE_Q]:
            return self._plan_q_phase(second)

        groups = group_by_shapes(self._view, ready, self._key)
        if len(groups) > 1:
            return self._refuse_odd_ones(groups)
        self._sequence.mismatch_at = None
        if veterans := self._roll.veterans_to_hear(ready):
            return f"these tensors differ from the last round's, so {names_of(veterans)} must say which hold"
        # Waiting for these would be a deadlock if they, on another key, wait for the ready ones.
        moved_on = [
            entry for entry in self._roll.in_state(pb.OFFER_STATE_SKIPPING) if self._roll.waits_elsewhere(entry)
        ]
        if not ready or len(ready) + len(moved_on) < self._min_trainers:
            self._sequence.quorum_at = None
            self._refuse_lost(ready)
            self._sequence.awaited = [entry.id for entry in self._run.entries if self._key not in entry.offers]
            return self._roll.too_few(ready, self._all_runs)
        if not any(self._tools.drafter.weight(entry.offers[self._key]) for entry in ready):
            return self._no_weight(ready)
        return self._plan_when_due(ready)

    def _plan_when_due(self, ready: list[Entry]) -> str | None:
        sequence, patience = self._sequence, self._run.patience_seconds
        if sequence.quorum_at is None:
            sequence.quorum_at = self._view.now
        aborted = self._tools.attempts.aborted(self._run.name, self._key, self._round)
        missing = [] if aborted else self._roll.missing()  # a retry has done its waiting
        ready = self._without_quitters(ready, aborted) if aborted else ready
        if missing and not self._view.reached(sequence.quorum_at + patience):
            sequence.awaited = [entry.id for entry in missing]
            return f"waiting up to {patience:g} s for {names_of(missing)} to call {self._roll.awaited_call}"
        if (reason := self._start(ready)) is not None:
            return reason

        sequence.last_size = len(ready)
        sequence.signature = signature(ready[0].offers[self._key])
        sequence.attendance.keep_only({entry.id for entry in self._run.entries})
        for entry in ready:
            if entry.offers[self._key].weight or not self._roll.is_step:  # a late optimizer comes back with weight 0
                sequence.attendance.attended(entry.id, self._round)
        for entry in missing:
            sequence.attendance.missed(entry.id)
        if missing:
            late = f"{names_of(missing)}, not ready after {patience:g} s"
            self._view.note_failure(f"Round {self._round} of run {self._run.name!r} goes without {late}")
        self._refuse(self._roll.in_state(pb.OFFER_STATE_SKIPPING), pb.FAULT_SKIPPED, "")
        return None

    def _without_quitters(self, ready: list[Entry], aborted: pb.Plan) -> list[Entry]:
        """A trainer whose timeout is shorter than a round would otherwise abort every attempt at it."""
        serials = {contribution.trainer: contribution.serial for contribution in aborted.contributions}
        offers = {entry: entry.offers[self._key] for entry in ready}
        rest = [entry for entry, offer in offers.items() if serials.get(entry.id, offer.serial) == offer.serial]
        has_weight = any(self._tools.drafter.weight(offers[entry]) for entry in rest)
        return rest if len(rest) >= self._min_trainers and has_weight else ready

    def _refuse_lost(self, ready: list[Entry]) -> bool:
        """Ends calls whose contribution has been counted, if no further round can come to answer them."""
        ledger, key = self._view.ledger, self._key
        lost = [e for e in ready if e.offers[key].weight and ledger.has_counted(e.id, key, e.offers[key].serial)]
        others = (entry for entry in self._run.entries if entry not in ready)
        if not lost or len(self._run.entries) < self._min_trainers or not all(map(self._roll.waits_elsewhere, others)):
            return False
        self._refuse(
            lost, pb.FAULT_PEER, "This contribution was counted in a round whose mean was lost on its way here."
        )
        return True

    def _plan_q_phase(self, entries: list[Entry]) -> str | None:
        key, ledger = self._key, self._view.ledger
        current = [
            entry
            for entry in entries
            if entry.id not in self._roll.benched and ledger.last_round(entry.id, key, p_phase=True) >= self._round
        ]
        alike = [entry for entry in current if entry.offers[key].basis == current[0].offers[key].basis]
        group = next(iter(group_by_shapes(self._view, alike, key)), [])
        needed = min(self._sequence.last_size or self._min_trainers, self._min_trainers)  # P may have had skippers
        if len(group) >= needed and any(self._tools.drafter.weight(e.offers[key]) for e in group):
            return self._start(group)
        self._refuse(entries, pb.FAULT_START_AGAIN, "too few trainers of the P phase are left")
        return "starting again from the P phase"

    def _start(self, entries: list[Entry]) -> str | None:
        draft = self._tools.drafter.draft(entries, self._key, self._round)
        if draft is None:
            return "no peer that every trainer can reach is free to reduce"
        self._tools.attempts.start(draft.plan, draft.eligible)
        return None

    def _refuse_odd_ones(self, groups: list[list[Entry]]) -> str:
        sequence = self._sequence
        if sequence.mismatch_at is None:
            sequence.mismatch_at = self._view.now
        if not self._roll.missing() or self._view.reached(sequence.mismatch_at + _VOTE_SECONDS):
            for odd in groups[1]:
                if reason := self._tools.mismatches.explain(groups[0][0], odd, self._key):
                    self._refuse([odd], pb.FAULT_MISMATCH, reason)
                    sequence.attendance.missed(odd.id)
        return f"the tensors of {names_of(groups[1])} do not match those of {names_of(groups[0])}"

    def _no_weight(self, ready: list[Entry]) -> str:
        if self._refuse_lost(ready):
            return "a contribution was already counted"
        if others := [entry for entry in self._run.entries if entry not in ready]:
            return f"every ready trainer has weight 0, so the round waits for {names_of(others)}"
        reason = f"Every trainer of run {self._run.name!r} gave weight 0, so there is no mean. One must give more."
        self._refuse(ready, pb.FAULT_NO_WEIGHT, reason)
        return reason

    def _refuse(self, entries: list[Entry], fault: pb.Fault.ValueType, reason: str) -> None:
        for entry in entries:
            entry.refuse(self._key, fault, reason)
            self._view.wake_at = self._view.now  # the others may be free to go now

    def _explain(self, reason: str) -> None:
        """Sends changed reasons, but not so often that quick rounds pay for them."""
        view, sequence = self._view, self._sequence
        if sequence.explain_at is None:
            sequence.explain_at = view.now + view.heartbeat_seconds / 20
        waiting = {(e.id, e.offers[self._key].serial): e for e in self._run.entries if self._key in e.offers}
        reasons = {offer: self._roll.benched.get(entry.id, reason) for offer, entry in waiting.items()}
        if reasons == sequence.explained or not view.reached(sequence.explain_at):
            return
        for offer, entry in waiting.items():
            if sequence.explained.get(offer) != reasons[offer]:
                entry.host.send(pb.Order(waiting=pb.Waiting(trainer=entry.id, key=self._key, reason=reasons[offer])))
        sequence.explained, sequence.explain_at = reasons, view.now + view.heartbeat_seconds / 5
