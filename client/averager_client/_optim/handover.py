"""A trainer that leaves first lets its run's keeper have the head, since it may be the last one to hold it."""

import asyncio
import logging
from collections.abc import Callable

from averager.errors import AveragerError, RunEnded
from averager.wire import pb
from averager_client._link.waiting import Deadline

logger = logging.getLogger("averager")

_PATIENCE_SECONDS = 10.0  # while this trainer is sending nothing
_QUIET_SECONDS = 3.0
_POLL_SECONDS = 0.02


def wait_for_keeper(ask: Callable[[Deadline], pb.HeadStatus], is_sending: Callable[[], bool], step: int) -> None:
    """`ask` returns a fresh head status."""
    whole, idle, has_told = Deadline(_QUIET_SECONDS), Deadline(_PATIENCE_SECONDS), False
    try:
        while (status := ask(idle)).keeper_is_behind and not (status.donors or status.hold):
            if is_sending():
                idle = Deadline(_PATIENCE_SECONDS)
            if whole.elapsed_seconds > whole.seconds and not has_told:
                has_told = True
                logger.warning("Waiting for the run's keeper to save step %d. Ctrl-C leaves at once.", step)
            idle.run(asyncio.sleep(_POLL_SECONDS), lambda: "")
        is_settled = bool(status.has_keeper or status.donors or status.hold)
    except AveragerError as error:
        is_settled = isinstance(error, RunEnded)  # a directive has ended its history, so no keeper wants it
    if not is_settled:
        logger.warning("This trainer leaves at step %d, which the run's keeper has not said that it has saved.", step)
