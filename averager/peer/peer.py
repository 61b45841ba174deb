"""A peer from start to shutdown. It is the same class embedded in a trainer and under `averager serve`."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Self

from averager.compression.chunks import Mean
from averager.compression.staging import Budget
from averager.config.address import Address
from averager.config.settings import PeerSettings
from averager.identity import name_prefix, new_id
from averager.peer.attachment import LINGER_SECONDS, LocalAttachment, error_for
from averager.peer.driver import Driver
from averager.peer.keeper_attachment import KeeperAttachment
from averager.peer.peer_service import PeerService
from averager.peer.rounds import Rounds
from averager.peer.trainer_service import SLOWEST_REDIAL_SECONDS, TrainerService
from averager.peer.transfer import StateTransfer
from averager.security.access import credentials_for, invite_in
from averager.security.credentials import NEVER, Credentials
from averager.security.directives import DirectiveFiles
from averager.security.revocations import RevocationFiles
from averager.swarm import effects
from averager.swarm.node import Node
from averager.transport.dialer import Dialer
from averager.transport.interfaces import choose_advertise, choose_listen
from averager.transport.server import Server
from averager.wire import pb
from averager.wire.features import own_features

logger = logging.getLogger("averager")

_GRACE_SECONDS = 0.5


class Peer:
    def __init__(
        self,
        settings: PeerSettings,
        me: pb.PeerInfo,
        credentials: Credentials | None,
        server: Server | None,
        files: RevocationFiles | None,
        directive_files: DirectiveFiles | None,
    ) -> None:
        # Without a secret there are no invites to revoke, and anyone may direct a run.
        is_genuine = credentials.is_genuine if credentials else lambda signed: isinstance(signed, pb.SignedDirective)
        node = Node(me, list(map(str, settings.join)), settings.silence, time.monotonic(), is_genuine)
        self.address, self.listening = me.address, server.address if server else None
        self.driver, budget = Driver(node, Dialer(credentials)), Budget(settings.memory)
        self._server, self._files, self._directive_files = server, files, directive_files
        self._rounds, self._transfer = Rounds(self.driver, budget), StateTransfer(self.driver)
        self._trainer_service = TrainerService(self.driver, self._rounds, self._transfer, budget)
        self.driver.handlers[effects.Revoke] = lambda effect: self._revoke(effect.revocation)
        self.driver.handlers[effects.SaveDirective] = self._save_directive

    @classmethod
    async def start(cls, settings: PeerSettings, prepare: Callable[[Self], None] = lambda _: None) -> Self:
        """Returns once the peer is up, and dials on in the background. If it is cancelled, nothing stays.

        `prepare` runs before any other peer or trainer can have heard from it.
        """
        invite = invite_in(settings.secret)
        me = pb.PeerInfo(id=new_id(invite), name=name_prefix(invite) + settings.name, features=own_features())
        me.standalone, me.bandwidth_mbps = settings.standalone, settings.bandwidth
        # What blocks runs on threads, since other peers may share this loop. It all comes before the port is bound.
        credentials, server = await asyncio.to_thread(credentials_for, settings.secret, me.id), None
        files = RevocationFiles(settings.state_dir, credentials) if settings.state_dir and credentials else None
        saved = await asyncio.to_thread(files.load) if files else []
        directive_files = DirectiveFiles(settings.state_dir, credentials) if settings.state_dir else None
        directives = await asyncio.to_thread(directive_files.load) if directive_files else []
        if settings.outbound_only:
            me.reachability = pb.REACHABILITY_OUTBOUND_ONLY
        else:
            listen = settings.listen or await asyncio.to_thread(choose_listen, settings.join, settings.advertise)
            host, port = settings.advertise or await asyncio.to_thread(choose_advertise, listen, settings.join)
            server = Server(listen, credentials)
            me.address = str(Address(host, port or server.address.port))

        peer = cls(settings, me, credentials, server, files, directive_files)
        peer.driver.node.revocations.learn(saved)
        peer.driver.node.directives.learn(directives)
        prepare(peer)
        if server:
            for revocation in peer.driver.node.revocations.by_name.values():
                server.gate.revoke(revocation)  # before the first call
            service = PeerService(peer.driver, peer._rounds, peer._transfer, files, directive_files)
            await server.start(service, peer._trainer_service)
        peer.driver.tick()
        if credentials and credentials.expires != NEVER:
            peer.driver.tasks.spawn(peer._leave_on_expiry(credentials))
        return peer

    def attach(self, trainer: pb.Trainer) -> LocalAttachment:
        return LocalAttachment(self.driver, self._rounds, self._transfer, trainer)

    def attach_keeper(self, run: str, receive: Callable[[Mean], None]) -> KeeperAttachment:
        """`receive` gets the committed mean of each phase of the run's steps, and must not block."""
        attachment = KeeperAttachment(self.driver, self._transfer, run)
        self._rounds.keepers[attachment.id] = receive
        return attachment

    async def run_until(self, stop: asyncio.Event) -> None:
        """Raises the reason if the peer is excluded from its swarm first, or fails."""
        node = self.driver.node
        excluded = asyncio.create_task(self.driver.updated.until(lambda: node.exclusion))
        excluded.add_done_callback(lambda _: stop.set())
        await stop.wait()
        excluded.cancel()
        if node.exclusion:
            raise error_for(node.exclusion)

    async def close(self, *own: LocalAttachment, clean: bool = True) -> None:
        """Waits, for a bounded time, until others have what they need. `own` trainers leave with it."""
        with self.driver.input() as node:
            node.member.leave()
        await asyncio.gather(
            self.driver.updated.until(lambda: node.member.is_idle or node.is_stranded, LINGER_SECONDS),
            *(attachment.close(clean=clean) for attachment in own),
        )
        if node.exclusion and node.peers.me.standalone:
            await asyncio.sleep(1.5 * SLOWEST_REDIAL_SECONDS)  # so that its trainers can dial again, and hear why
        await self._trainer_service.close(LINGER_SECONDS)
        await self.driver.stop()
        self._rounds.close()
        if self._server:
            await self._server.stop(_GRACE_SECONDS)
        await self.driver.tasks.finish(_GRACE_SECONDS)

    def _revoke(self, revocation: pb.Revocation) -> None:
        if self._server:
            self._server.gate.revoke(revocation)
        if self._files and (reason := self._files.save(revocation)):
            problem = f"The revocation of {revocation.name!r} is not saved: {reason}"
            logger.warning("%s. After a restart only other peers will know of it. Set --state-dir.", problem)

    def _save_directive(self, effect: effects.SaveDirective) -> None:
        if self._directive_files and (reason := self._directive_files.save(effect.signed)):
            logger.warning("The directive for run %r is not saved: %s. Set --state-dir.", effect.run, reason)

    async def _leave_on_expiry(self, credentials: Credentials) -> None:
        """It checks at each update, since a timer does not count the time that a machine sleeps."""
        node = self.driver.node
        await self.driver.updated.until(lambda: node.role is None or credentials.why_expired() is not None)
        if node.role is not None:
            with self.driver.input():
                node.exclude(pb.FAULT_AUTH, credentials.expiry_reason())
