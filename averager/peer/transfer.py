"""Routes a trainer's state request to its donor, and the donor's bytes back. Nothing is stored on the way."""

import asyncio

import grpc

from averager.peer.driver import Driver
from averager.swarm import effects
from averager.swarm.roles.follower import Follower
from averager.swarm.roles.leader import Leader
from averager.transport.pipes import Pipe, pull, push
from averager.wire import pb
from averager.wire.greetings import is_reachable

_MOST_HOPS = 4  # while leaders change, two peers may each take the other for one
_REQUESTS_QUEUED = 32


class StateTransfer:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._node, self._dialer, self._tasks = driver, driver.node, driver.dialer, driver.tasks
        self._queues: dict[str, asyncio.Queue[tuple[pb.StateRequest, Pipe]]] = {}  # by donor
        self._expected: dict[str, Pipe] = {}  # those that a Give is to fill, by ticket
        driver.handlers[effects.ServeState] = self._serve_through_leader

    def take(self, request: pb.StateRequest) -> Pipe:
        """The pipe is closed at once if there is no way to the donor."""
        peers, role = self._node.peers, self._node.role
        pipe, host = Pipe(self._node.clock.silence_seconds), peers.roster.get(request.donor.peer)
        request.hops += 1
        if host is None or request.hops > _MOST_HOPS:
            pipe.close()
        elif host.id == peers.me.id:
            self._queue_for_donor(request, pipe)
        elif is_reachable(host) and not request.via_leader:
            self._tasks.spawn(pull(request, self._dialer.channel(peers.address_of(host), host.id), pipe))
        elif isinstance(role, Follower):
            self._tasks.spawn(pull(request, self._towards_leader(role), pipe))
        elif isinstance(role, Leader) and (follower := role.roster.followers.get(host.id)):
            self.expect(request.ticket, pipe)
            with self._driver.input():
                follower.send(pb.Order(wish=request))
        else:
            pipe.close()
        return pipe

    async def next_request(self, donor: str) -> tuple[pb.StateRequest, Pipe]:
        return await self._queue(donor).get()

    def expect(self, ticket: str, pipe: Pipe) -> None:
        self._expected = {known: other for known, other in self._expected.items() if not other.is_closed}
        self._expected[ticket] = pipe

    def claim(self, ticket: str) -> Pipe | None:
        """Where a Give's chunks go. A follower forwards them, since it may be carrying the donor's tunnel."""
        pipe, role = self._expected.pop(ticket, None), self._node.role
        if pipe is None and isinstance(role, Follower) and not role.is_tunnelled:
            pipe = Pipe(self._node.clock.silence_seconds)
            self._tasks.spawn(push(ticket, self._towards_leader(role), pipe))
        return pipe

    def forget(self, donor: str) -> None:
        queue = self._queues.pop(donor, None)
        while queue and not queue.empty():
            queue.get_nowait()[1].close()

    def _towards_leader(self, role: Follower) -> grpc.aio.Channel:
        return self._dialer.channel(role.address, role.next_hop)

    def _queue_for_donor(self, request: pb.StateRequest, pipe: Pipe) -> None:
        donor, member = request.donor.trainer, self._node.member
        if (donor in member.trainers or donor in member.keepers) and not self._queue(donor).full():
            self._queue(donor).put_nowait((request, pipe))
        else:
            pipe.close()

    def _queue(self, donor: str) -> asyncio.Queue[tuple[pb.StateRequest, Pipe]]:
        return self._queues.setdefault(donor, asyncio.Queue(_REQUESTS_QUEUED))

    def _serve_through_leader(self, effect: effects.ServeState) -> None:
        if isinstance(role := self._node.role, Follower):
            pipe = Pipe(self._node.clock.silence_seconds)
            self._queue_for_donor(effect.request, pipe)
            self._tasks.spawn(push(effect.request.ticket, self._towards_leader(role), pipe))
