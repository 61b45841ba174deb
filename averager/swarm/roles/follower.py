"""The role of a peer that has a leader: one control stream, with reports going up and orders coming down."""

from collections.abc import Iterator

from averager.errors import ProtocolError
from averager.identity import invite_of, may_speak_for
from averager.swarm.effects import Dial, HangUp, Link, Send
from averager.swarm.member.member import Member
from averager.swarm.roles.seeker import Follow
from averager.swarm.roles.tunnels import Tunnels
from averager.swarm.state.peers import View
from averager.wire import pb


class Follower:
    def __init__(self, view: View, member: Member, new_links: Iterator[Link], choice: Follow) -> None:
        self._view = view
        self._member = member
        self.link = next(new_links)
        self.leader = choice.leader
        self.address = choice.address
        self.next_hop = choice.carrier or choice.leader.id  # the peer at that address
        self.is_tunnelled = bool(choice.carrier)
        self.tunnels = Tunnels(view, new_links, choice.address, choice.leader.id)
        self._leadership: pb.Leadership | None = None
        self._known_revoked: set[str] = set()  # to the leader
        self._heard_at = self._reported_at = view.now
        view.leadership = None
        view.effects.append(Dial(self.link, choice.address, self.next_hop))
        first = pb.Notice(hello=member.hello())
        first.hello.wants_tunnel = self.is_tunnelled
        self.send(first)

    def on_notice(self, link: Link, notice: pb.Notice) -> bool:
        """Returns whether it was passed on to the leader."""
        hello = notice.hello
        if (
            hello.wants_tunnel
            and not (hello.carrier or self.is_tunnelled)
            and may_speak_for(self._view.me.id, hello.peer.id)
        ):
            self.tunnels.open(link, hello)
        return self.tunnels.carry(link, notice)

    def on_order(self, order: pb.Order) -> None:
        if order.HasField("plan") and not self._member.can_hold(order.plan):
            raise ProtocolError("a plan came twice, or too many have had no verdict")
        is_outranked = invite_of(self.leader.id) and not invite_of(self._view.me.id)
        if order.HasField("rejection") and (self._leadership or is_outranked):
            raise ProtocolError("it turns away a peer that it has let in, or is a volunteer and turns away a holder")
        self._heard_at = self._view.now
        if order.HasField("roster"):
            if invite_of(order.roster.leadership.leader.id) != invite_of(self.leader.id):
                raise ProtocolError("the leader is not who its roster says")
            self._leadership = order.roster.leadership
            self._view.learn(order.roster.revocations)
            self._known_revoked |= {revocation.name for revocation in order.roster.revocations}
            self._view.term = max(self._view.term, self._leadership.term)
            self._view.silence_seconds = order.roster.silence_seconds
            if not invite_of(self.leader.id):
                self._view.trusted_silence_seconds = order.roster.silence_seconds
            self._view.set_roster(order.roster.peers)
        for notice in self._member.on_order(order):
            self.send(notice)

    def step(self) -> bool:
        """Returns whether the leader still counts as alive."""
        view = self._view
        if view.reached(self._heard_at + view.silence_seconds):
            return False
        # Vouching stops early, so that the first follower to give up is not sent back to a silent leader.
        view.leadership = None if view.reached(self._heard_at + view.silence_seconds / 2) else self._leadership
        for name in sorted(view.revoked.keys() - self._known_revoked) if self._leadership else ():
            self._known_revoked.add(name)
            self.send(pb.Notice(revocation=view.revoked[name]))
        if self._member.changed or view.reached(self._reported_at + view.heartbeat_seconds):
            self._reported_at = view.now
            self.send(pb.Notice(report=self._member.report()))
        return True

    def send(self, notice: pb.Notice) -> None:
        self._view.effects.append(Send(self.link, notice))

    def hang_up(self) -> None:
        self._view.effects.append(HangUp(self.link))
        self.tunnels.close()
