"""The role of a peer that has a leader: one control stream, with reports going up and orders coming down."""

from collections.abc import Iterator

from averager.swarm.effects import Dial, HangUp, Link, Send
from averager.swarm.member import Member
from averager.swarm.seeker import Follow
from averager.swarm.tunnels import Tunnels
from averager.swarm.view import View
from averager.v1 import swarm_pb2 as pb


class Follower:
    def __init__(self, view: View, member: Member, new_links: Iterator[Link], choice: Follow) -> None:
        self._view = view
        self._member = member
        self.link = next(new_links)
        self.leader = choice.leader
        self.address = choice.address
        self.is_tunnelled = choice.through_tunnel
        self.tunnels = Tunnels(view, new_links, choice.address)
        self._leadership: pb.Leadership | None = None
        self._heard_at = self._reported_at = view.now
        view.leadership = None
        view.effects.append(Dial(self.link, choice.address))
        first = pb.Notice(hello=member.hello())
        first.hello.wants_tunnel = choice.through_tunnel
        self.send(first)

    def on_notice(self, link: Link, notice: pb.Notice) -> bool:
        """Returns whether it was passed on to the leader."""
        if notice.hello.wants_tunnel and not notice.hello.carrier and not self.is_tunnelled:
            self.tunnels.open(link, notice.hello)
        return self.tunnels.carry(link, notice)

    def on_order(self, order: pb.Order) -> None:
        self._heard_at = self._view.now
        if order.HasField("roster"):
            self._leadership = order.roster.leadership
            self._view.term = max(self._view.term, self._leadership.term)
            self._view.silence_seconds = order.roster.silence_seconds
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
        if self._member.changed or view.reached(self._reported_at + view.heartbeat_seconds):
            self._reported_at = view.now
            self.send(pb.Notice(report=self._member.report()))
        return True

    def send(self, notice: pb.Notice) -> None:
        self._view.effects.append(Send(self.link, notice))

    def hang_up(self) -> None:
        self._view.effects.append(HangUp(self.link))
        self.tunnels.close()
