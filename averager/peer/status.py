"""Answers the question of what the swarm is doing. Only the leader knows it all, so a follower asks there."""

from contextlib import suppress

from averager.swarm.node import Node
from averager.swarm.roles.follower import Follower
from averager.swarm.status import status_of
from averager.transport.dialer import Dialer
from averager.transport.streams import StreamClosed, unary
from averager.wire import pb


class StatusDesk:
    def __init__(self, node: Node, dialer: Dialer) -> None:
        self._node = node
        self._dialer = dialer

    async def status(self, *, forwarded: bool = False) -> pb.Status:
        node, view = self._node, self._node.view
        status = None
        if isinstance(node.role, Follower) and view.leadership and not forwarded:
            request = pb.StatusRequest(forwarded=not node.role.is_tunnelled)
            with suppress(StreamClosed):
                async with self._dialer.channel(node.role.address, node.role.next_hop) as channel:
                    status = await unary(channel, "PeerService/GetStatus", request, pb.Status, view.silence_seconds / 2)
        status = status or status_of(node)
        status.asked = view.me.id
        status.troubles[:] = node.troubles()
        return status
