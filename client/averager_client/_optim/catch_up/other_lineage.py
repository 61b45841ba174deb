"""Joining a run that has come further under another lineage.

A model with lazy tensors has other shapes until its first forward pass, so the leader cannot match it to its run.
Only a snapshot tells such a model from one that really differs, and its header is enough for that.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial

from averager import limits
from averager.compression.compressors.base import Named
from averager.errors import ProtocolError
from averager.replica.answers import checking
from averager.replica.replica import Tree, require_no_nan
from averager.wire import pb
from averager_client._link.waiting import Deadline
from averager_client._optim.catch_up.download import Download
from averager_client._optim.catch_up.retries import Retries
from averager_client._rounds.context import OPTIMIZER_KEY, TrainerContext


def fetch_without_lineage(trainer: TrainerContext, check: Callable[[Tree], object], own_buffers: Named) -> Tree | None:
    """For a trainer whose parameters have no shapes yet. So it cannot tell how large a snapshot should be either."""

    def find() -> pb.OtherLineage:
        training = pb.Training(serial=next(trainer.serials), lineage=b"no shapes yet")
        deadline = Deadline(trainer.timeout_seconds)
        return trainer.link.publish(training, OPTIMIZER_KEY, deadline, confirm=True).other_lineage

    return fetch_snapshot(
        trainer, find, lambda _, snapshot: check(snapshot), own_buffers, largest_bytes=4 * limits.VALUES
    )


def fetch_snapshot(
    trainer: TrainerContext,
    find: Callable[[], pb.OtherLineage],
    check: Callable[[pb.OtherLineage, Tree], object],
    own_buffers: Named,
    largest_bytes: int,
) -> Tree | None:
    """None if `find` names no donor. It is asked anew for each try, since donors come and go."""
    retries = Retries(trainer.timeout_seconds)
    while (other := find()).donors:
        request = retries.next_request(other.donors)
        try:
            with closing(Download(trainer, request, largest_bytes, partial(check, other))) as download:
                document = next(download.documents(), {})
            with checking():
                snapshot: Tree = document["snapshot"]
                require_no_nan(snapshot, own_buffers)
                return snapshot
        except ProtocolError as error:
            retries.failed(request.donor, error)
    return None
