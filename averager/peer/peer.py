"""A peer from start to shutdown. It is the same class embedded in a trainer and under `averager serve`."""

import asyncio
import secrets
import time
from typing import Self

from averager.address import Address
from averager.peer.attachment import LINGER_SECONDS, LocalAttachment
from averager.peer.driver import Driver
from averager.peer.peer_service import PeerService
from averager.peer.relay import Relay
from averager.peer.remote_lanes import Connections
from averager.peer.rounds import Rounds
from averager.peer.status import StatusDesk
from averager.peer.trainer_service import TrainerService
from averager.rpc.dialer import Dialer
from averager.rpc.interfaces import choose_advertise, choose_listen
from averager.rpc.server import Server
from averager.rpc.tls import issue_credentials
from averager.settings import PeerSettings
from averager.swarm.node import Node
from averager.tasks import Tasks
from averager.v1 import swarm_pb2 as pb

_GRACE_SECONDS = 0.5


def new_id() -> str:
    return secrets.token_hex(8)


class Peer:
    def __init__(self, settings: PeerSettings, me: pb.PeerInfo, dialer: Dialer, server: Server | None) -> None:
        node = Node(me, [str(address) for address in settings.join], settings.silence_seconds, time.monotonic())
        self.address = me.address
        self._server = server
        self._tasks = Tasks()
        self._driver = Driver(node, dialer, self._tasks)
        self._rounds = Rounds(self._driver, Connections(node.view, dialer, self._tasks), self._tasks)
        self._relay = Relay(self._driver, dialer, self._tasks)
        self.desk = StatusDesk(node, dialer)
        self._trainer_service = TrainerService(self._driver, self._relay, self.attach, self._tasks)

    @classmethod
    async def start(cls, settings: PeerSettings) -> Self:
        """Returns once the peer is up. It goes on dialling its join addresses in the background."""
        me = pb.PeerInfo(
            id=new_id(),
            name=settings.name,
            standalone=settings.standalone,
            bandwidth_mbps=settings.bandwidth_mbps,
        )
        # Key derivation and name lookups block, and other peers may share this loop.
        credentials = await asyncio.to_thread(issue_credentials, settings.secret, me.id) if settings.secret else None
        dialer, server = Dialer(credentials), None
        if settings.outbound_only:
            me.reachability = pb.REACHABILITY_OUTBOUND_ONLY
        else:
            listen = settings.listen or await asyncio.to_thread(choose_listen, settings.join, settings.advertise)
            server = Server(listen, credentials)
            me.address = str(
                await asyncio.to_thread(choose_advertise, server.address, settings.advertise, settings.join)
            )

        peer = cls(settings, me, dialer, server)
        if server:
            await server.start(
                PeerService(peer._driver, peer._rounds, peer._relay, peer.desk, peer._tasks), peer._trainer_service
            )
        peer._driver.tick()
        return peer

    @property
    def listening(self) -> Address | None:
        return self._server.address if self._server else None

    def attach(self, trainer: pb.Trainer) -> LocalAttachment:
        return LocalAttachment(self._driver, self._rounds, self._relay, self.desk, trainer)

    async def close(self, *own: LocalAttachment, clean: bool = True) -> None:
        """Lingers, for a bounded time, until others have what they need. `own` trainers leave with it."""
        with self._driver.acting() as node:
            node.member.leave()
        await asyncio.gather(
            self._driver.until(lambda: node.member.is_idle or node.is_stranded, LINGER_SECONDS),
            *(attachment.close(clean=clean) for attachment in own),
        )
        await self._trainer_service.close(LINGER_SECONDS)
        await self._driver.stop()
        self._rounds.close()
        if self._server:
            await self._server.stop(_GRACE_SECONDS)
        await self._tasks.finish(_GRACE_SECONDS)
