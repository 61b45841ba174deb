"""The leader's open attempts, and the rule that ends them.

- Commit when every surviving contributor has staged, or when anyone has seen the attempt committed.
- Abort when a survivor has failed, or when a peer is gone and a survivor still lacks chunks.
- An attempt that was adopted from an earlier leader follows the same rule, once its other peers have had time to come.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from averager import limits
from averager.swarm.links.evidence import Evidence
from averager.swarm.links.penalties import Penalties
from averager.swarm.links.speeds import Speeds
from averager.swarm.links.stragglers import find_straggler
from averager.swarm.membership.roster import Roster
from averager.swarm.planning.chronicler import Chronicler
from averager.swarm.planning.forecasts import Forecasts
from averager.swarm.planning.plan_builder import participants_of
from averager.swarm.planning.statistics import Statistics
from averager.swarm.state import NodeState
from averager.text import quoted
from averager.wire import pb
from averager.wire.clipping import find_understated_norm


@dataclass(slots=True)
class Attempt:
    plan: pb.Plan
    opened_at: float
    adopted: bool
    eligible: frozenset[str] = frozenset()  # the peers that could have had a share
    laid_out_at: float = 0.0  # when its shares were chosen
    informed: set[str] = field(default_factory=set)  # followers that have the plan
    contributors: list[str] = field(init=False)
    reducers: list[str] = field(init=False)
    participants: list[str] = field(init=False)
    straggler_tolerated: bool = False

    def __post_init__(self) -> None:
        self.contributors = list(dict.fromkeys(c.peer for c in self.plan.contributions))
        self.reducers = [share.peer for share in self.plan.shares]
        self.participants = participants_of(self.plan)


class Attempts:
    def __init__(
        self,
        state: NodeState,
        roster: Roster,
        penalties: Penalties,
        speeds: Speeds,
        statistics: Statistics,
        forecasts: Forecasts,
        chronicler: Chronicler,
    ) -> None:
        self._clock, self._outbox, self._peers, self._ledger = state.clock, state.outbox, state.peers, state.ledger
        self._roster, self._penalties, self._speeds, self._statistics = roster, penalties, speeds, statistics
        self._forecasts, self._chronicler = forecasts, chronicler
        self.open: dict[str, Attempt] = {}
        self._started = Counter[int]()  # how many this leader has started in each of its terms
        self._aborted: dict[tuple[str, str], pb.Plan] = {}  # by run and key, until the next attempt starts

    def start(self, plan: pb.Plan, eligible: frozenset[str], offers: Sequence[pb.Offer]) -> None:
        laid_out_at = now = self._clock.now
        if forecast := self._forecasts.confirm(plan, eligible, offers):
            eligible, laid_out_at = forecast.eligible, forecast.made_at
        else:
            plan.attempt = self._new_id()
        attempt = self.open[plan.attempt] = Attempt(
            plan, now, adopted=False, eligible=eligible, laid_out_at=laid_out_at
        )
        attempt.informed.update(attempt.participants)
        if aborted := self._aborted.pop((plan.run, plan.key), None):
            _count_failure(aborted, plan)
        self._statistics.planned(plan)
        self._chronicler.planned(plan)
        self._roster.send_plan(plan, attempt.participants)

    def adopt(self, peer: str, plans: list[pb.Plan]) -> None:
        """Records exactly the attempts that an arriving peer holds."""
        for attempt in self.open.values():
            attempt.informed.discard(peer)
        for plan in plans:
            self.open.setdefault(plan.attempt, Attempt(plan, self._clock.now, adopted=True)).informed.add(peer)

    def judge(self) -> None:
        for attempt in list(self.open.values()):
            attempt.informed.intersection_update(self._roster.followers)
            if (verdict := self._verdict(attempt)) is not None:
                self._end(attempt, verdict)

    def abort_own(self, reason: str) -> None:
        for attempt in list(self.open.values()):
            if not attempt.adopted:
                self._end(attempt, pb.Verdict(reason=reason))

    def abort_for_straggler(self, attempt: Attempt, patience_seconds: float, can_spare: Callable[[str], bool]) -> None:
        clock = self._clock
        if attempt.straggler_tolerated or not clock.reached(attempt.opened_at + 3 * clock.heartbeat_seconds):
            return
        slow = find_straggler(self._flows(attempt), max(patience_seconds, clock.silence_seconds))
        if slow is None or slow.peer not in attempt.participants or not can_spare(slow.peer):
            return
        attempt.straggler_tolerated = self._penalties.tolerates_straggler(slow.peer, slow.seconds_left)
        if not attempt.straggler_tolerated:
            self._end(attempt, pb.Verdict(reason=self._penalties.why_suspended(slow.peer) or ""))

    def aborted(self, run: str, key: str, round_number: int) -> pb.Plan | None:
        """The attempt that a round would retry. Offers cannot tell, since their failures may be from older rounds."""
        plan = self._aborted.get((run, key))
        return plan if plan and plan.round >= round_number else None

    def forget_aborted(self, *, unless: Callable[[tuple[str, str]], bool]) -> None:
        """`unless` takes a run and a key."""
        self._aborted = {name: plan for name, plan in self._aborted.items() if unless(name)}

    def unstaged(self, attempt: Attempt) -> list[str]:
        staged = {peer for peer, progress in self._progress(attempt).items() if progress.stage == pb.STAGE_STAGED}
        return [peer for peer in attempt.contributors if peer not in staged]

    def _new_id(self) -> str:
        term = self._peers.term
        self._started[term] += 1
        return f"{term}.{self._started[term]}.{self._peers.me.id}"

    def _verdict(self, attempt: Attempt) -> pb.Verdict | None:
        if attempt.adopted and self._ledger.has_committed(attempt.plan):
            return pb.Verdict(commit=True)
        if attempt.adopted and self._was_own(attempt.plan):
            return pb.Verdict(reason="it was aborted while this peer was away")
        if (failure := self._failure(attempt)) is not None:
            return pb.Verdict(reason=failure)

        absent = [peer for peer in attempt.participants if peer not in attempt.informed]
        if attempt.adopted and any(self._may_still_come(peer, attempt) for peer in absent):
            return None
        if self._survivors_have_staged(attempt):
            is_clipped = attempt.plan.reduction == pb.REDUCTION_CLIPPED
            return self._check_norms(attempt) if is_clipped else pb.Verdict(commit=True)
        return pb.Verdict(reason=f"{self._peers.name_of(absent[0])} is gone") if absent else None

    def _survivors_have_staged(self, attempt: Attempt) -> bool:
        survivors = attempt.informed.intersection(attempt.contributors)
        return bool(survivors) and survivors.isdisjoint(self.unstaged(attempt))

    def _check_norms(self, attempt: Attempt) -> pb.Verdict | None:
        """The caps follow from declared norms, so the surviving reducers must have measured no more than those."""
        progress, reducers = self._progress(attempt), attempt.informed.intersection(attempt.reducers)
        if not all(peer in progress and progress[peer].norms for peer in reducers):
            return None
        found = find_understated_norm(attempt.plan, {peer: progress[peer].norms for peer in sorted(reducers)})
        if found is None:
            return pb.Verdict(commit=True)
        (culprit, reducer), name_of = found, self._peers.name_of
        name = quoted(culprit.name)
        reason = f"the values of trainer {name} are larger than it said, according to {name_of(reducer)}"
        self._penalties.sent_bad_values(culprit.peer, reducer, reason)
        return pb.Verdict(reason=reason)

    def _blame(self, attempt: Attempt, peer: str, progress: pb.Progress) -> str:
        """Penalises the peer at fault and returns the reason. A peer may blame only the other end of its own lanes."""
        name_of, reason = self._peers.name_of, progress.reason
        sender, reducer = progress.bad_sender, progress.bad_reducer
        if sender in attempt.contributors and (peer == sender or peer in attempt.reducers):
            accuser = progress.reducer if peer == sender and progress.reducer in attempt.reducers else peer
            complaint = f"could not be used at {name_of(accuser)}: {reason}"
            self._penalties.sent_bad_values(sender, accuser, f"its chunks {complaint}")
            return f"the chunks of {name_of(sender)} {complaint}"
        if reducer in attempt.reducers:
            self._penalties.link_broke(reducer, reducer)
            if peer != reducer:  # one that finds fault with two reducers is the likelier culprit
                self._penalties.link_broke(peer, reducer)
            return f"the mean from {name_of(reducer)} could not be used at {name_of(peer)}: {reason}"
        if progress.reducer in attempt.reducers and not attempt.adopted:
            self._penalties.link_broke(peer, progress.reducer)
        return f"at {name_of(peer)}, {reason}"

    def _failure(self, attempt: Attempt) -> str | None:
        for peer, progress in self._progress(attempt).items():
            if progress.stage == pb.STAGE_FAILED:
                return self._blame(attempt, peer, progress)
        for peer in attempt.contributors:
            if peer in self._roster.followers and peer not in attempt.informed:
                return f"{self._peers.name_of(peer)} does not hold it"
        return None

    def _may_still_come(self, peer: str, attempt: Attempt) -> bool:
        """It may know of a commit or an abort, so the verdict waits for it for up to a silence limit."""
        dropped_at = self._roster.dropped_at.get(peer, -math.inf)
        if peer in self._roster.followers or dropped_at >= attempt.opened_at - self._clock.silence_seconds:
            return False
        return not self._clock.reached(attempt.opened_at + self._clock.silence_seconds)

    def _was_own(self, plan: pb.Plan) -> bool:
        is_own_term = any(plan.attempt.startswith(f"{term}.") for term in self._started)
        return is_own_term and plan.attempt.endswith(f".{self._peers.me.id}")

    def _progress(self, attempt: Attempt) -> dict[str, pb.Progress]:
        followers, attempt_id = self._roster.followers, attempt.plan.attempt
        informed = (peer for peer in attempt.participants if peer in attempt.informed)
        return {peer: found for peer in informed if (found := followers[peer].progress.get(attempt_id)) is not None}

    def _flows(self, attempt: Attempt) -> dict[str, Iterable[pb.Flow]]:
        return {peer: progress.flows for peer, progress in self._progress(attempt).items()}

    def _measure_links(self, attempt: Attempt) -> None:
        self._speeds.keep_only(self._roster.followers)
        if attempt.laid_out_at >= self._speeds.changed_at:  # else it was planned for other speeds
            hints = {peer: entry.info.bandwidth_mbps for peer, entry in self._roster.followers.items()}
            flows, now = self._flows(attempt), self._clock.now
            self._speeds.observe(Evidence.of(attempt.plan, attempt.eligible, flows, attempt.opened_at, now, hints))

    def _end(self, attempt: Attempt, verdict: pb.Verdict) -> None:
        plan = attempt.plan
        del self.open[plan.attempt]
        if verdict.commit:
            self._ledger.record(plan)
            self._statistics.committed(plan)
            self._chronicler.committed(plan, (self._roster.followers[peer] for peer in attempt.informed))
            if not attempt.adopted:
                self._measure_links(attempt)
                self._forecasts.announce(plan, self._clock.now - attempt.opened_at, self._new_id)
        else:
            self._aborted[plan.run, plan.key] = self.aborted(plan.run, plan.key, plan.round + 1) or plan
            text = f"An attempt at round {plan.round} of run {quoted(plan.run)} was aborted: {verdict.reason}"
            self._outbox.record_failure(text, log=False)  # its trainers' own peers log it
        verdict.attempt = plan.attempt
        order = pb.Order(verdict=verdict)
        for peer in attempt.participants:
            if peer in attempt.informed:
                self._roster.followers[peer].send(order)


def _count_failure(aborted: pb.Plan, retry: pb.Plan) -> None:
    """A retry can be planned before the offers' peers have heard of the abort."""
    failures = {(c.trainer, c.serial): limits.after(c.failures, limits.FAILURES) for c in aborted.contributions}
    for contribution in retry.contributions:
        contribution.failures = max(contribution.failures, failures.get((contribution.trainer, contribution.serial), 0))
