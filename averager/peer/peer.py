"""A peer from start to shutdown. It is the same class embedded in a trainer and under `averager serve`."""

import asyncio
import time
from typing import Self

from averager.compression.staging import Budget
from averager.config.address import Address
from averager.config.settings import PeerSettings
from averager.identity import name_prefix, new_id
from averager.peer.attachment import LINGER_SECONDS, LocalAttachment
from averager.peer.driver import Driver
from averager.peer.peer_service import PeerService
from averager.peer.remote_lanes import Connections
from averager.peer.rounds import Rounds
from averager.peer.status import StatusDesk
from averager.peer.trainer_service import SLOWEST_REDIAL_SECONDS, TrainerService
from averager.peer.transfer.router import Relay
from averager.security.access import credentials_for, invite_in
from averager.security.credentials import NEVER, Credentials
from averager.security.revocations import RevocationFiles
from averager.swarm import effects
from averager.swarm.node import Node
from averager.tasks import Tasks
from averager.transport.dialer import Dialer
from averager.transport.interfaces import choose_advertise, choose_listen
from averager.transport.server import Server
from averager.wire import pb

_GRACE_SECONDS = 0.5


class Peer:
    def __init__(
        self, settings: PeerSettings, me: pb.PeerInfo, credentials: Credentials | None, server: Server | None
    ) -> None:
        join = [str(address) for address in settings.join]
        node = Node(me, join, settings.silence, time.monotonic(), credentials.is_genuine if credentials else None)
        dialer, budget = Dialer(credentials), Budget(settings.memory)
        self.address = me.address
        self._server = server
        self._tasks = Tasks()
        self._driver = Driver(node, dialer, self._tasks)
        self._rounds = Rounds(self._driver, Connections(node.view, dialer, self._tasks), budget, self._tasks)
        self._relay = Relay(self._driver, dialer, self._tasks)
        self.desk = StatusDesk(node, dialer)
        self._trainer_service = TrainerService(self._driver, self._relay, self.attach, budget, self._tasks)
        self._files = RevocationFiles(settings.state_dir, credentials) if settings.state_dir and credentials else None
        self._driver.handlers[effects.Revoke] = lambda effect: self._revoke(effect.revocation)

    @classmethod
    async def start(cls, settings: PeerSettings) -> Self:
        """Returns once the peer is up. It goes on dialling its join addresses in the background."""
        invite = invite_in(settings.secret)
        me = pb.PeerInfo(
            id=new_id(invite),
            name=name_prefix(invite) + settings.name,
            standalone=settings.standalone,
            bandwidth_mbps=settings.bandwidth,
        )
        # Key derivation and name lookups block, and other peers may share this loop.
        credentials, server = await asyncio.to_thread(credentials_for, settings.secret, me.id), None
        if settings.outbound_only:
            me.reachability = pb.REACHABILITY_OUTBOUND_ONLY
        else:
            listen = settings.listen or await asyncio.to_thread(choose_listen, settings.join, settings.advertise)
            server = Server(listen, credentials)
            me.address = str(
                await asyncio.to_thread(choose_advertise, server.address, settings.advertise, settings.join)
            )

        peer = cls(settings, me, credentials, server)
        if peer._files:
            peer._driver.node.view.learn(await asyncio.to_thread(peer._files.load))
        if server:
            for revocation in peer._driver.node.view.revoked.values():
                server.gate.revoke(revocation)  # before the first call
            await server.start(
                PeerService(peer._driver, peer._rounds, peer._relay, peer.desk, peer._tasks), peer._trainer_service
            )
        peer._driver.tick()
        if credentials and credentials.expires != NEVER:
            peer._tasks.spawn(peer._leave_on_expiry(credentials))
        return peer

    @property
    def listening(self) -> Address | None:
        return self._server.address if self._server else None

    def attach(self, trainer: pb.Trainer) -> LocalAttachment:
        return LocalAttachment(self._driver, self._rounds, self._relay, self.desk, trainer)

    async def banishment(self) -> pb.Refusal:
        """Waits until this peer is out of its swarm for good, which most never are."""
        node = self._driver.node
        while node.banishment is None:
            await self._driver.stepped.wait()
        return node.banishment

    async def close(self, *own: LocalAttachment, clean: bool = True) -> None:
        """Lingers, for a bounded time, until others have what they need. `own` trainers leave with it."""
        with self._driver.acting() as node:
            node.member.leave()
        await asyncio.gather(
            self._driver.until(lambda: node.member.is_idle or node.is_stranded, LINGER_SECONDS),
            *(attachment.close(clean=clean) for attachment in own),
        )
        if node.banishment and node.view.me.standalone:
            await asyncio.sleep(1.5 * SLOWEST_REDIAL_SECONDS)  # a trainer may have missed why it was cut off, and ask
        await self._trainer_service.close(LINGER_SECONDS)
        await self._driver.stop()
        self._rounds.close()
        if self._server:
            await self._server.stop(_GRACE_SECONDS)
        await self._tasks.finish(_GRACE_SECONDS)

    def _revoke(self, revocation: pb.Revocation) -> None:
        if self._server:
            self._server.gate.revoke(revocation)
        if self._files:
            self._files.save(revocation)

    async def _leave_on_expiry(self, credentials: Credentials) -> None:
        """It looks at each step, since no timer counts the time that a machine sleeps."""
        node = self._driver.node
        await self._driver.until(lambda: node.role is None or credentials.lapse() is not None)
        if node.role is not None:
            with self._driver.acting():
                node.banish(pb.FAULT_AUTH, credentials.expiry_reason())
