"""Keeps a run's chronicle on the keeper's disk, so that its curves, credits and cursors outlast a restart."""

import asyncio
import logging
import threading

from averager.peer.keeper_attachment import KeeperAttachment
from averager.store import Store
from averager.store.chronicles import save_chronicle
from averager.swarm.state.chronicles import KnownChronicle

logger = logging.getLogger("averager")

_SECONDS_BETWEEN_SAVES = 2.0  # after a crash, the steps since the last save are added from their files


class ChronicleSaver:
    def __init__(self, peer: KeeperAttachment, store: Store, stopping: threading.Event) -> None:
        self._peer, self._store, self._stopping = peer, store, stopping
        self._revision = 0  # the last that it has tried to save
        self._has_warned = False

    async def run(self) -> None:
        while not self._stopping.is_set():
            await self._peer.updated.until(lambda: self._stopping.is_set() or self._unsaved())
            await self.save()
            await self._peer.updated.until(self._stopping.is_set, _SECONDS_BETWEEN_SAVES)

    async def save(self) -> None:
        if known := self._unsaved():
            self._revision = known.revision
            try:
                await asyncio.to_thread(save_chronicle, self._store, known.as_sent())
            except OSError as error:
                if not self._has_warned:
                    logger.warning("Metrics and credits are not saved in %s: %s.", self._store.folder, error.strerror)
                self._has_warned = True

    def _unsaved(self) -> KnownChronicle | None:
        known = self._peer.chronicle_of(self._store.contents.head)
        return known if known and known.revision != self._revision else None
