"""The role of a peer that has a leader: one control stream, with reports going up and orders coming down.

- The leader counts as alive until the stream closes, or is silent for the silence limit.
- The leader is sent no offer and no plan that needs a feature which it has not listed.
"""

from collections.abc import Iterator, Sequence

from averager.errors import ProtocolError
from averager.identity import invite_of, may_speak_for
from averager.swarm.effects import Dial, HangUp, Send, StreamId
from averager.swarm.election.succession import succession_order
from averager.swarm.member.member import Member
from averager.swarm.roles.seeker import Follow
from averager.swarm.roles.tunnels import Tunnels
from averager.swarm.state import NodeState
from averager.swarm.state.pace import Pace
from averager.wire import pb
from averager.wire.changes import RecentPlans, changed_peers, changed_plan
from averager.wire.checks import check_order
from averager.wire.features import KEEPER


class Follower:
    def __init__(self, state: NodeState, member: Member, stream_ids: Iterator[StreamId], choice: Follow) -> None:
        self._clock, self._outbox, self._peers = state.clock, state.outbox, state.peers
        self._revocations, self._directives = state.revocations, state.directives
        self._member, self._plans, self._pace = member, RecentPlans(), Pace(state.clock)
        self.stream = next(stream_ids)
        self.leader = choice.leader
        self.address = choice.address
        self.next_hop = choice.carrier or choice.leader.id  # the peer at that address
        self.is_tunnelled = bool(choice.carrier)
        self.tunnels = Tunnels(state.outbox, stream_ids, choice.address, choice.leader.id)
        self.leadership: pb.Leadership | None = None  # what others are told: only while the leader is heard
        self._announced: pb.Leadership | None = None  # in the last roster
        self._listed: Sequence[pb.PeerInfo] = ()  # likewise
        self._known_revoked: set[str] = set()  # to the leader
        self._known_directives: set[bytes] = set()  # likewise
        self._heard_at = self._reported_at = state.clock.now
        state.outbox.emit(Dial(self.stream, choice.address, self.next_hop))
        member.drop_unsupported(self.leader)
        first = pb.Notice(hello=member.hello())
        first.hello.wants_tunnel = self.is_tunnelled
        self.send(first)

    def on_notice(self, stream: StreamId, notice: pb.Notice) -> bool:
        """Returns whether it was passed on to the leader."""
        hello, me = notice.hello, self._peers.me.id
        if hello.wants_tunnel and not (hello.carrier or self.is_tunnelled) and may_speak_for(me, hello.peer.id):
            self.tunnels.open(stream)
            hello.carrier = me
        return self.tunnels.carry(stream, notice)

    def on_order(self, order: pb.Order) -> None:
        check_order(order := self._made_whole(order))
        if order.HasField("plan") and not self._member.can_hold(order.plan):
            raise ProtocolError("a plan came twice, or too many have had no verdict")
        is_outranked = invite_of(self.leader.id) and not invite_of(self._peers.me.id)
        if order.HasField("rejection") and (self._announced or is_outranked):
            raise ProtocolError("it turns away a peer that it has let in, or is a volunteer and turns away a holder")
        if order.HasField("roster") and invite_of(order.roster.leadership.leader.id) != invite_of(self.leader.id):
            raise ProtocolError("the leader is not who its roster says")
        self._heard_at = self._clock.now
        if order.HasField("plan"):
            self._plans.add(order.plan)
        if order.HasField("roster"):
            self._announced, self._listed = order.roster.leadership, order.roster.peers
            self._revocations.learn(order.roster.revocations)
            self._known_revoked |= {revocation.name for revocation in order.roster.revocations}
            self._directives.learn(order.roster.directives)
            self._known_directives |= {signed.directive for signed in order.roster.directives}
            self._clock.adopt_silence(order.roster.silence_seconds, is_trusted=not invite_of(self.leader.id))
            self._peers.raise_term(self._announced.term)
            self._peers.set_roster(order.roster.peers)
        for notice in self._member.on_order(order):
            self.send(notice)

    def update(self) -> bool:
        """Returns whether the leader still counts as alive."""
        clock, revoked = self._clock, self._revocations.by_name
        if clock.reached(self._heard_at + clock.silence_seconds):
            return False
        # This ends early, so that the first follower to give up on a silent leader is not referred back to it.
        self.leadership = None if clock.reached(self._heard_at + clock.silence_seconds / 2) else self._announced
        for name in sorted(revoked.keys() - self._known_revoked) if self._announced else ():
            self._known_revoked.add(name)
            self.send(pb.Notice(revocation=revoked[name]))
        for signed in self._directives.signed() if self._announced and KEEPER in self.leader.features else ():
            if signed.directive not in self._known_directives:
                self._known_directives.add(signed.directive)
                self.send(pb.Notice(directive=signed))
        if (self._member.changed and self._pace.is_due()) or clock.reached(self._reported_at + clock.heartbeat_seconds):
            self._report()
        return True

    def send(self, notice: pb.Notice) -> None:
        self._outbox.emit(Send(self.stream, notice))

    def hang_up(self) -> None:
        self._outbox.emit(HangUp(self.stream))
        self.tunnels.close()

    def _report(self) -> None:
        self._reported_at = self._clock.now
        self._member.drop_unsupported(self.leader)
        notice = pb.Notice(report=self._member.report())
        self._pace.pause_after(len(notice.report.offers) + len(notice.report.attempts))
        self.send(notice)

    def _made_whole(self, order: pb.Order) -> pb.Order:
        """A roster's revocations and directives only add to those that are known, so the new ones are enough."""
        if order.HasField("plan_change"):
            return pb.Order(plan=changed_plan(self._plans.before(order.plan_change.plan), order.plan_change))
        if order.HasField("roster_change"):
            whole = pb.Order(roster=order.roster_change.roster)
            whole.roster.ClearField("peers")
            whole.roster.peers.extend(sorted(changed_peers(self._listed, order.roster_change), key=succession_order))
            return whole
        return order
