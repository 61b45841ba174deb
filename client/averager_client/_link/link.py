"""A trainer's blocking interface to its peer. The peer's own work is done on the background thread."""

import asyncio
import concurrent.futures
import copy
import functools
import math
from collections.abc import Sequence
from typing import Self

from averager.compression.chunks import Mean
from averager.compression.vectors import Source
from averager.config.address import Address
from averager.config.settings import PeerSettings
from averager.errors import AveragerError, PeerError, RunEnded, report_crash
from averager.peer.attachment import LINGER_SECONDS, LocalAttachment, error_for
from averager.peer.peer import Peer
from averager.security.access import credentials_for
from averager.tasks import Tasks
from averager.text import sentence
from averager.transport.dialer import Dialer
from averager.transport.pipes import Pipe
from averager.wire import pb
from averager_client._link import background
from averager_client._link.connection import ServerConnection
from averager_client._link.remote import RemoteAttachment
from averager_client._link.waiting import Deadline


class PeerLink:
    def __init__(self, trainer: pb.Trainer) -> None:
        self.trainer = trainer  # the leader may change its name
        self.tasks = Tasks(self._fail)  # they end with the link
        self.transfers = Tasks(self._fail)  # the same, but closing waits a while for these
        self._peer: Peer | None = None
        self._closing: concurrent.futures.Future[None] | None = None
        self._failure = ""
        self._claiming = asyncio.Lock()  # a claim replaces the last
        self._opening: asyncio.Task[LocalAttachment | RemoteAttachment] | None = None

    def open(self, settings: PeerSettings, server: Address | None) -> Self:
        """Attaches to a server or, without one, embeds a peer. Wherever it is interrupted, `close` undoes it."""

        async def attach() -> None:
            self._opening = asyncio.create_task(self._attach(settings, server))
            await self._opening

        Deadline(math.inf).wait(attached := background.submit(attach()))
        attached.result()
        return self

    @property
    def _attachment(self) -> LocalAttachment | RemoteAttachment:
        assert self._opening is not None
        return self._opening.result()

    @property
    def address(self) -> str:
        return self._attachment.address

    @property
    def is_closed(self) -> bool:
        return self._closing is not None

    def require_open(self) -> None:
        if self.is_closed:
            raise PeerError(self._failure or "This Averager is closed. Make a new one.")

    def offer(
        self, offer: pb.Offer, manifest: Sequence[pb.TensorSpec], source: Source
    ) -> concurrent.futures.Future[Mean | AveragerError]:
        """Offers one phase. The future holds its mean, or the error to raise if it is refused or withdrawn."""

        async def contribute() -> Mean | AveragerError:
            outcome = await self._attachment.contribute(offer, manifest, source)
            if outcome is None:
                return PeerError(self._failure or "The Averager was closed while this call was waiting.")
            return outcome if isinstance(outcome, Mean) else error_for(outcome)

        return background.submit(contribute())

    def withdraw(self, offer: pb.Offer) -> pb.Withdrawal:
        return background.run(self._attachment.withdraw(offer.key, offer.serial))

    def skip(self, offer: pb.Offer) -> None:
        background.run(self._attachment.skip(offer.key, offer.serial))

    def was_counted(self, key: str, serial: int, deadline: Deadline) -> bool:
        settling = self._attachment.settle(key, serial)
        return deadline.run(settling, lambda: f"the last call's round has no verdict yet: {self.reason(key)}")

    def reason(self, key: str) -> str:
        """What the offer on a key waits for."""
        return background.run(self._attachment.reason(key))

    def pause(self, paused: bool) -> None:
        background.run(self._attachment.pause(paused))

    def status(self) -> pb.Status:
        self.require_open()
        return background.run(self._attachment.status())

    def show(self, activity: pb.Activity) -> None:
        """It goes out with the next message to the leader."""
        background.soon(functools.partial(self.trainer.activity.CopyFrom, copy.copy(activity)))

    def publish(self, training: pb.Training, key: str, deadline: Deadline, *, confirm: bool) -> pb.HeadStatus:
        self.require_open()
        status = deadline.run(self._attachment.publish(training, confirm=confirm), lambda: self.reason(key))
        self.require_open()  # a link that closed meanwhile gives an empty status, which looks like the head's
        if confirm and status.refusal:
            raise (RunEnded if status.has_ended else PeerError)(status.refusal)
        return status

    def claim(self, claim: pb.Claim) -> concurrent.futures.Future[pb.Lease]:
        """The lease is empty if the link has closed meanwhile, or the swarm has none to give."""

        async def wait_for_lease() -> pb.Lease:
            async with self._claiming:
                return await self._attachment.claim(claim)

        self.require_open()
        return background.submit(wait_for_lease())

    def request_state(self, request: pb.StateRequest) -> Pipe:
        return background.run(self._attachment.take(request))

    async def next_state_request(self) -> tuple[pb.StateRequest, Pipe]:
        """Another trainer's request, and where the answer goes. It is for the background thread."""
        return await self._attachment.next_request()

    def close(self, *, clean: bool) -> concurrent.futures.Future[None]:
        """Leaves the run. Only clean departures can end it for the others."""
        self._closing = self._closing or background.submit(self._close(clean))
        return self._closing

    async def _attach(self, settings: PeerSettings, server: Address | None) -> LocalAttachment | RemoteAttachment:
        if server is None:
            self._peer = await Peer.start(settings)
            return self._peer.attach(self.trainer)
        credentials = await asyncio.to_thread(credentials_for, settings.secret, self.trainer.id)
        connection = await ServerConnection(Dialer(credentials), str(server), self.trainer).start()
        return RemoteAttachment(connection, self.transfers.spawn)

    async def _cancel_opening(self) -> bool:
        """Returns whether the trainer is attached. An opening that fails or is cancelled cleans up after itself."""
        if (opening := self._opening) is None:
            return False
        opening.cancel()
        await asyncio.wait([opening])
        return not (opening.cancelled() or opening.exception())

    async def _close(self, clean: bool) -> None:
        if not await self._cancel_opening():
            return
        await self.transfers.finish(LINGER_SECONDS)
        await self.tasks.finish(0)
        await self.transfers.finish(0)
        if self._peer and isinstance(self._attachment, LocalAttachment):
            await self._peer.close(self._attachment, clean=clean)
        else:
            await self._attachment.close(clean=clean)

    def _fail(self, error: BaseException) -> None:
        self._failure = sentence(report_crash("a background task of this trainer", error))
        self.close(clean=False)
