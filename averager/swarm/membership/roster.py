"""The leader's roster: who follows, who is still expected, who can be dialled, and who is gone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from averager.identity import invite_of
from averager.swarm.effects import HangUp, Link
from averager.swarm.membership.contacts import Contacts, Trouble
from averager.swarm.state.peers import View, describe, is_reachable, succession_order
from averager.wire import pb

_SLOWEST_DIAL_BACK_SECONDS = 60.0
_HANDOVER_SECONDS = 5.0
_SECONDS_A_LINE = 4e-6  # of a roster, sent to one peer: so rosters take about 200 Mbit/s of the leader's link at most
_LONGEST_REASON = 400


@dataclass(slots=True)
class Seat:
    """A peer as its leader sees it. The leader's own peer is one too, with no link."""

    info: pb.PeerInfo
    report: pb.Report
    send: Callable[[pb.Order], None]
    link: Link | None
    joined_at: float
    heard_at: float
    dialled_back: bool = False
    standings: dict[str, pb.Standing] = field(default_factory=dict)  # as last sent

    def progress(self, attempt: str) -> pb.Progress | None:
        return next((progress for progress in self.report.attempts if progress.attempt == attempt), None)


class Roster:
    def __init__(self, view: View, contacts: Contacts, gone: set[str]) -> None:
        self._view = view
        self._contacts = contacts
        self._since = self._beat_at = view.now
        self._changed = True
        self._revocations_told = 0
        self._untold: pb.Roster | None = None
        self._told_at = -math.inf
        self.followers: dict[str, Seat] = {}
        # The last leader's followers. No round is planned until each is back or given up.
        self.expected = {peer.id: peer for peer in view.roster.values() if peer.id not in gone}
        self.written_off_at = {peer: lost.since for peer, lost in view.lost.items()} | dict.fromkeys(gone, view.now)

    def add(self, follower: Seat) -> None:
        self.followers[follower.info.id] = follower
        self.expected.pop(follower.info.id, None)
        self._changed = True
        if follower.link is not None:
            self._view.note(f"Joined: {describe(follower.info)}")

    def drop(self, peer: str, why: str, *, clean: bool = False) -> None:
        follower = self.followers.pop(peer, None)
        if follower and follower.link is not None:
            self._view.effects.append(HangUp(follower.link))
        info = follower.info if follower else self.expected.pop(peer)
        if clean:
            self._view.note(f"Left: {describe(info)}, which {why}")
        else:
            self._view.note_failure(f"Lost: {describe(info)}, which {why}")
        recent = self._view.now - 2 * self._view.silence_seconds
        self.written_off_at = {gone: at for gone, at in self.written_off_at.items() if at > recent}
        self.written_off_at[peer] = self._view.now
        self._changed = True

    def check(self) -> None:
        view = self._view
        for follower in list(self.followers.values()):
            if follower.link is None:
                continue
            if view.is_revoked(follower.info.id):
                self.drop(follower.info.id, "is on an invite that has been revoked")
            elif view.reached(follower.heard_at + view.silence_seconds):
                self.drop(follower.info.id, f"was silent for {view.silence_seconds:g} s")
            elif follower.info.address and not follower.dialled_back:
                self._dial_back(follower)
        for peer in list(self.expected.values()):
            if view.reached(self._since + view.silence_seconds) or view.is_revoked(peer.id) or self._has_died(peer):
                self.drop(peer.id, "did not come to the new leader")

    def announce(self) -> None:
        """Everyone gets the whole roster, so in a large swarm changes are gathered for a while."""
        view = self._view
        has_revoked = len(view.revoked) > self._revocations_told
        if self._changed or has_revoked:
            self._untold = self._compose()
            self._changed, self._revocations_told = False, len(view.revoked)
        if self._untold and (has_revoked or view.reached(self._told_at + _SECONDS_A_LINE * len(self.followers) ** 2)):
            self.tell_changes()
        elif view.reached(self._beat_at + view.heartbeat_seconds):
            self.broadcast(pb.Order(heartbeat=pb.Heartbeat()))

    def tell_changes(self) -> None:
        if self._untold:
            order, self._untold, self._told_at = pb.Order(roster=self._untold), None, self._view.now
            self.broadcast(order)

    def rightful_leader(self) -> pb.PeerInfo | None:
        """If this leader is a volunteer: a holder of the secret that could take over, and has come to stay."""
        view = self._view
        for follower in self.followers.values() if invite_of(view.me.id) else ():
            is_able = follower.dialled_back and not (invite_of(follower.info.id) or follower.report.leaving)
            if is_able and view.reached(follower.joined_at + _HANDOVER_SECONDS):
                return follower.info
        return None

    def broadcast(self, order: pb.Order) -> None:
        self._beat_at = self._view.now
        for follower in self.followers.values():
            follower.send(order)

    def _compose(self) -> pb.Roster:
        view, has_followers = self._view, len(self.followers) > 1
        me = self.followers[view.me.id].info
        if has_followers:
            me.reachability = pb.REACHABILITY_REACHABLE
        peers = [follower.info for follower in self.followers.values()] + list(self.expected.values())
        view.leadership = pb.Leadership(leader=me, term=view.term, has_followers=has_followers)
        roster = pb.Roster(
            leadership=view.leadership,
            peers=sorted(peers, key=succession_order),
            silence_seconds=view.silence_seconds,
            revocations=view.revoked.values(),
        )
        view.set_roster(roster.peers)
        return roster

    def _dial_back(self, follower: Seat) -> None:
        """Goes on until it is answered, so that a peer whose port opens later gets its share."""
        info = follower.info
        answer = self._contacts.ask(
            info.address, since=follower.joined_at, slowest_seconds=_SLOWEST_DIAL_BACK_SECONDS, callee=info.id
        )
        if answer is None:
            return
        before = info.reachability
        if isinstance(answer, Trouble):
            info.reachability = pb.REACHABILITY_OUTBOUND_ONLY
            info.unreachable_reason = f"the leader cannot dial it at {info.address}: {answer.reason}"[:_LONGEST_REASON]
        else:
            info.reachability, info.unreachable_reason = pb.REACHABILITY_REACHABLE, ""
            follower.dialled_back = True
        self._changed |= info.reachability != before

    def _has_died(self, peer: pb.PeerInfo) -> bool:
        if not is_reachable(peer):
            return False
        view = self._view
        since = self._since - view.greeting_seconds  # a greeting that the seeker left in flight counts
        answer = self._contacts.ask(
            view.address_of(peer), since=since, slowest_seconds=view.heartbeat_seconds, callee=peer.id
        )
        return isinstance(answer, Trouble)
