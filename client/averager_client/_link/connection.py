"""Gives a trainer its peer: an embedded one, or one in another process."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from averager.config.address import Address
from averager.config.settings import PeerSettings
from averager.peer.attachment import Attachment
from averager.peer.peer import Peer
from averager.security.access import credentials_for
from averager.transport.dialer import Dialer
from averager.wire import pb
from averager_client._link.presence import Presence
from averager_client._link.remote import RemoteAttachment


@dataclass(frozen=True)
class Connection:
    attachment: Attachment
    close: Callable[[bool], Coroutine[Any, Any, None]]  # takes whether the departure is clean


async def embed(settings: PeerSettings, trainer: pb.Trainer) -> Connection:
    peer = await Peer.start(settings)
    attachment = peer.attach(trainer)
    return Connection(attachment, lambda clean: peer.close(attachment, clean=clean))


async def attach(address: Address, secret: str | None, trainer: pb.Trainer) -> Connection:
    credentials = await asyncio.to_thread(credentials_for, secret, trainer.id)
    presence = Presence(Dialer(credentials), str(address), trainer)
    await presence.start()
    attachment = RemoteAttachment(presence)
    return Connection(attachment, lambda clean: attachment.close(clean=clean))
