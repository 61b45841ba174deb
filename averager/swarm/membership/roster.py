"""The leader's roster: who follows, who is still expected, who can be dialled, and who is gone.

- A peer of the last leader's roster stays `expected` until it follows, fails to answer, or a silence limit passes.
- Only the leader's own call makes a peer reachable.
- `tell_changes` sends every change so far, so a plan that follows it names no peer that a follower does not know.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from averager.swarm.effects import HangUp, StreamId
from averager.swarm.membership.contacts import Contacts
from averager.swarm.state import NodeState
from averager.wire import pb
from averager.wire.changes import RecentPlans, plan_change, roster_change
from averager.wire.features import CHANGES
from averager.wire.greetings import DialFailure, describe, is_reachable

_SLOWEST_DIAL_BACK_SECONDS = 60.0
_SECONDS_A_LINE = 4e-6  # of a roster, sent to one peer: so rosters take about 200 Mbit/s of the leader's link at most
_LONGEST_REASON = 400


@dataclass(slots=True)
class PeerEntry:
    """A peer as its leader sees it. The leader's own peer has an entry too, with no stream."""

    info: pb.PeerInfo
    report: pb.Report
    send: Callable[[pb.Order], None]
    stream: StreamId | None
    joined_at: float
    heard_at: float
    dialled_back: bool = False
    has_roster: bool = False
    standings: dict[str, pb.Standing] = field(default_factory=dict)  # as last sent
    plans: RecentPlans = field(default_factory=RecentPlans)  # likewise
    revisions: dict[str, int] = field(default_factory=dict)  # of the chronicles that it has, by run
    progress: dict[str, pb.Progress] = field(init=False)  # by attempt, as last reported
    takes_changes: bool = field(init=False)

    def __post_init__(self) -> None:
        self.takes_changes = self.stream is not None and CHANGES in self.info.features
        self.take_report(self.report)

    def take_report(self, report: pb.Report) -> None:
        self.report, self.progress = report, {progress.attempt: progress for progress in report.attempts}


class Roster:
    def __init__(self, state: NodeState, contacts: Contacts, gone: set[str], order: Callable[[pb.PeerInfo], Any]):
        self._clock, self._outbox, self._peers = state.clock, state.outbox, state.peers
        self._revocations, self._directives = state.revocations, state.directives
        self._contacts, self._order = contacts, order
        self._since = self._broadcast_at = now = state.clock.now
        self.has_changed = True  # since the last `announce`
        self._signed_sent = 0  # how many revocations and directives
        self._unsent: pb.Roster | None = None
        self._sent, self._sent_at = pb.Roster(), -math.inf
        self.leadership = pb.Leadership()
        self.followers: dict[str, PeerEntry] = {}
        self.expected = {peer.id: peer for peer in state.peers.roster.values() if peer.id not in gone}
        self.dropped_at = {peer: lost.since for peer, lost in state.peers.lost.items()} | dict.fromkeys(gone, now)

    def add(self, follower: PeerEntry) -> None:
        self.followers[follower.info.id] = follower
        was_expected = self.expected.pop(follower.info.id, None) is not None
        if follower.stream is not None and is_reachable(follower.info) and not was_expected:
            follower.info.reachability = pb.REACHABILITY_UNCHECKED  # it has been away, and may have a new address
        self.has_changed = True
        if follower.stream is not None:
            self._outbox.log(f"Joined: {describe(follower.info)}")

    def drop(self, peer: str, why: str, *, clean: bool = False) -> None:
        follower = self.followers.pop(peer, None)
        if follower and follower.stream is not None:
            self._outbox.emit(HangUp(follower.stream))
        info = follower.info if follower else self.expected.pop(peer)
        if clean:
            self._outbox.log(f"Left: {describe(info)}, which {why}")
        else:
            self._outbox.record_failure(f"Lost: {describe(info)}, which {why}")
        recent = self._clock.now - 2 * self._clock.silence_seconds
        self.dropped_at = {gone: at for gone, at in self.dropped_at.items() if at > recent} | {peer: self._clock.now}
        self.has_changed = True

    def check(self) -> None:
        clock, is_revoked = self._clock, self._revocations.is_revoked
        for follower in [follower for follower in self.followers.values() if follower.stream is not None]:
            if is_revoked(follower.info.id):
                self.drop(follower.info.id, "is on an invite that has been revoked")
            elif clock.reached(follower.heard_at + clock.silence_seconds):
                self.drop(follower.info.id, f"was silent for {clock.silence_seconds:g} s")
            elif follower.info.address and not follower.dialled_back:
                self._dial_back(follower)
        for peer in list(self.expected.values()):
            if clock.reached(self._since + clock.silence_seconds) or is_revoked(peer.id) or self._has_died(peer):
                self.drop(peer.id, "did not come to the new leader")

    def announce(self) -> None:
        """Everyone hears of every change, and older peers get the whole roster, so a large swarm's go in batches."""
        clock, signed = self._clock, len(self._revocations.by_name) + self._directives.learnt
        is_urgent = signed > self._signed_sent
        if self.has_changed or is_urgent:
            self._unsent, self.has_changed, self._signed_sent = self._compose(), False, signed
        if self._unsent and (is_urgent or clock.reached(self._sent_at + _SECONDS_A_LINE * len(self.followers) ** 2)):
            self.tell_changes()
        elif clock.reached(self._broadcast_at + clock.heartbeat_seconds):
            self.broadcast(pb.Order(heartbeat=pb.Heartbeat()))

    def tell_changes(self) -> None:
        if self._unsent is None:
            return
        whole, change = pb.Order(roster=self._unsent), pb.Order(roster_change=roster_change(self._sent, self._unsent))
        self._sent, self._unsent = self._unsent, None
        self._sent_at = self._broadcast_at = self._clock.now
        for follower in self.followers.values():
            follower.send(change if follower.takes_changes and follower.has_roster else whole)
            follower.has_roster = True

    def send_plan(self, plan: pb.Plan, peers: Iterable[str]) -> None:
        self.tell_changes()  # a plan may name peers that have only just come
        orders: dict[tuple[str, bool] | None, pb.Order] = {None: pb.Order(plan=plan)}  # by the last that a peer got
        for follower in (self.followers[peer] for peer in peers):
            last = follower.plans.before(plan) if follower.takes_changes else None
            name = (last.attempt, last.is_forecast) if last else None
            if last and name not in orders:
                orders[name] = pb.Order(plan_change=plan_change(last, plan))
            follower.plans.add(plan)
            follower.send(orders[name])

    def broadcast(self, order: pb.Order) -> None:
        self._broadcast_at = self._clock.now
        for follower in self.followers.values():
            follower.send(order)

    def _compose(self) -> pb.Roster:
        me, has_followers = self.followers[self._peers.me.id].info, len(self.followers) > 1
        if has_followers:
            me.reachability = pb.REACHABILITY_REACHABLE
        peers = [follower.info for follower in self.followers.values()] + list(self.expected.values())
        self.leadership = pb.Leadership(leader=me, term=self._peers.term, has_followers=has_followers)
        roster = pb.Roster(
            leadership=self.leadership,
            peers=sorted(peers, key=self._order),
            silence_seconds=self._clock.silence_seconds,
            revocations=self._revocations.by_name.values(),
            directives=self._directives.signed(),
        )
        self._peers.set_roster(roster.peers)
        return roster

    def _dial_back(self, follower: PeerEntry) -> None:
        """Goes on until it is answered, so that a peer whose port opens later gets its share."""
        info = follower.info
        answer = self._contacts.ask(
            info.address, since=follower.joined_at, slowest_seconds=_SLOWEST_DIAL_BACK_SECONDS, callee=info.id
        )
        if answer is None:
            return
        before = info.reachability
        if isinstance(answer, DialFailure):
            info.reachability = pb.REACHABILITY_OUTBOUND_ONLY
            info.unreachable_reason = f"the leader cannot dial it at {info.address}: {answer.reason}"[:_LONGEST_REASON]
        else:
            info.reachability, info.unreachable_reason = pb.REACHABILITY_REACHABLE, ""
            follower.dialled_back = True
        self.has_changed |= info.reachability != before

    def _has_died(self, peer: pb.PeerInfo) -> bool:
        if not is_reachable(peer):
            return False
        since = self._since - self._contacts.timeout_seconds  # a greeting that the seeker left in flight counts too
        return isinstance(self._contacts.ask(self._peers.address_of(peer), since=since, callee=peer.id), DialFailure)
