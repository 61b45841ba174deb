"""A standalone peer together with its keepers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from averager.config.settings import ServeSettings
from averager.keeper.keeper import Keeper
from averager.peer.peer import Peer
from averager.store import Store
from averager.store.budget import KEEPERS_PERIODS
from averager.store.chronicles import load_chronicle
from averager.wire import pb


@asynccontextmanager
async def serving(settings: ServeSettings) -> AsyncIterator[tuple[Peer, list[Keeper]]]:
    """The stores are opened first, so that no trainer finds a kept run without its keeper."""
    async with AsyncExitStack() as stack:
        stores, chronicles, keepers = dict[str, Store](), dict[str, pb.Chronicle](), list[Keeper]()
        for run in settings.keep:
            assert settings.state_dir is not None
            stores[run] = await asyncio.to_thread(Store, settings.state_dir / "runs", run, KEEPERS_PERIODS)
            stack.callback(stores[run].close)
            chronicles[run] = await asyncio.to_thread(load_chronicle, stores[run], run)

        def attach_keepers(peer: Peer) -> None:
            for run, store in stores.items():
                keepers.append(Keeper(peer, run, store, chronicles[run], settings.memory))
                stack.push_async_callback(keepers[-1].close)

        peer = await Peer.start(settings, attach_keepers)
        stack.push_async_callback(peer.close)
        yield peer, keepers
