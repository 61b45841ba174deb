"""Routes a trainer's wish to its donor, and the donor's bytes back. Nothing is stored on the way."""

import asyncio

import grpc

from averager.peer.driver import Driver
from averager.peer.transfer.pipes import Pipe, pull, push
from averager.swarm import effects
from averager.swarm.roles.follower import Follower
from averager.swarm.roles.leader import Leader
from averager.swarm.state.peers import is_dialable
from averager.tasks import Tasks
from averager.transport.dialer import Dialer
from averager.wire import pb

_MOST_HOPS = 4  # while leaders change, two peers may each take the other for one
_WISHES_QUEUED = 32


class Relay:
    def __init__(self, driver: Driver, dialer: Dialer, tasks: Tasks) -> None:
        self._driver = driver
        self._node = driver.node
        self._dialer = dialer
        self._tasks = tasks
        self._queues: dict[str, asyncio.Queue[tuple[pb.StateRequest, Pipe]]] = {}  # by donor
        self._expected: dict[str, Pipe] = {}  # those that a Give is to fill, by ticket
        driver.handlers[effects.PassWish] = self._on_leaders_wish

    def take(self, wish: pb.StateRequest) -> Pipe:
        """The pipe is closed at once if there is no way to the donor."""
        view, role = self._node.view, self._node.role
        pipe, host = Pipe(view.silence_seconds), view.roster.get(wish.donor.peer)
        wish.hops += 1
        if host is None or wish.hops > _MOST_HOPS:
            pipe.close()
        elif host.id == view.me.id:
            self._hand_over(wish, pipe)
        elif is_dialable(host) and not wish.via_leader:
            self._tasks.spawn(pull(self._dialer.channel(view.address_of(host), host.id), wish, pipe))
        elif isinstance(role, Follower):
            self._tasks.spawn(pull(self._towards_leader(role), wish, pipe))
        elif isinstance(role, Leader) and (follower := role.roster.followers.get(host.id)):
            self.expect(wish.ticket, pipe)
            with self._driver.acting():
                follower.send(pb.Order(wish=wish))
        else:
            pipe.close()
        return pipe

    async def next_wish(self, donor: str) -> tuple[pb.StateRequest, Pipe]:
        return await self._queue(donor).get()

    def expect(self, ticket: str, pipe: Pipe) -> None:
        self._expected = {known: other for known, other in self._expected.items() if not other.is_closed}
        self._expected[ticket] = pipe

    def claim(self, ticket: str) -> Pipe | None:
        """Where a Give's parcels go. A follower passes them on: the giver may reach the leader only through it."""
        pipe, role = self._expected.pop(ticket, None), self._node.role
        if pipe is None and isinstance(role, Follower) and not role.is_tunnelled:
            pipe = Pipe(self._node.view.silence_seconds)
            self._tasks.spawn(push(self._towards_leader(role), ticket, pipe))
        return pipe

    def forget(self, donor: str) -> None:
        queue = self._queues.pop(donor, None)
        while queue and not queue.empty():
            queue.get_nowait()[1].close()

    def _towards_leader(self, role: Follower) -> grpc.aio.Channel:
        return self._dialer.channel(role.address, role.next_hop)

    def _hand_over(self, wish: pb.StateRequest, pipe: Pipe) -> None:
        donor = wish.donor.trainer
        if donor in self._node.member.trainers and not self._queue(donor).full():
            self._queue(donor).put_nowait((wish, pipe))
        else:
            pipe.close()

    def _queue(self, donor: str) -> asyncio.Queue[tuple[pb.StateRequest, Pipe]]:
        return self._queues.setdefault(donor, asyncio.Queue(_WISHES_QUEUED))

    def _on_leaders_wish(self, effect: effects.PassWish) -> None:
        if isinstance(role := self._node.role, Follower):
            pipe = Pipe(self._node.view.silence_seconds)
            self._hand_over(effect.wish, pipe)
            self._tasks.spawn(push(self._towards_leader(role), effect.wish.ticket, pipe))
