"""The keeper: what `averager serve --keep RUN --state-dir FOLDER` runs. It has none of the model's code."""

import asyncio
from collections.abc import Callable

from averager.config.settings import ServeSettings
from averager.keeper import serving
from averager.tasks import new_event_loop
from averager_client.demo._messages import KEEPER, RUN, KeeperJob, Listening, Report, Saved


def keep(job: KeeperJob, report: Callable[[Report], None]) -> None:
    """Keep the run until the process is ended."""
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve(job, report))


async def _serve(job: KeeperJob, report: Callable[[Report], None]) -> None:
    settings = ServeSettings.of(keep=RUN, state_dir=job.folder, name=KEEPER, listen="127.0.0.1:0", join=job.join)
    async with serving(settings) as (peer, (keeper,)):
        report(Listening(peer.address))
        await peer.driver.updated.until(lambda: keeper.store.contents.head.step >= job.step_to_report)
        report(Saved(keeper.store.contents.head.step))
        await peer.run_until(asyncio.Event())
