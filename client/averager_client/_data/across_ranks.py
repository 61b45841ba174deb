"""Leases for the ranks that have no link. Their claims go to rank 0 through the group's store.

A collective call would not do: loaders read ahead, so one rank may want samples while the others wait in a backward
pass.
"""

import itertools
import threading
import time
from contextlib import suppress
from typing import Any

from averager.errors import AveragerError, PeerError
from averager.wire import pb
from averager_client._data.leases import ClaimThroughLink
from averager_client._link.waiting import Deadline
from averager_client._rounds.context import TrainerContext

_POLL_SECONDS = 0.02
_CLOSED = "closed"
_GONE = "Rank 0 of this trainer has left its run, so there is no more data to draw."


class StoreClaims:
    """Those of one rank."""

    def __init__(self, store: Any, rank: int, timeout_seconds: float) -> None:
        self._store, self._rank, self._timeout_seconds = store, rank, timeout_seconds
        self._numbers = itertools.count()

    def claim(self, length: int, count: int) -> "_ClaimThroughStore":
        name = _name_of(self._rank, next(self._numbers))
        self._store.set(f"{name}/claim", pb.Claim(cursor=pb.Cursor(length=length), count=count).SerializeToString())
        return _ClaimThroughStore(self._store, f"{name}/lease", self._timeout_seconds)


class ClaimRelay:
    """Passes them on from rank 0, in a thread of its own."""

    def __init__(self, store: Any, size: int, trainer: TrainerContext) -> None:
        self._store, self._trainer = store, trainer
        self._taken = dict.fromkeys(range(1, size), 0)  # claims, by rank
        self._open: dict[str, ClaimThroughLink] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="averager-sampler", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _work(self) -> None:
        with suppress(RuntimeError):  # the store has gone with its group
            with suppress(AveragerError):  # which rank 0's own calls raise too
                while not self._stopping.wait(_POLL_SECONDS):
                    self._take_claims()
                    self._deliver()
            self._store.set(_CLOSED, "")

    def _take_claims(self) -> None:
        for rank, number in self._taken.items():
            if (data := _take(self._store, f"{(name := _name_of(rank, number))}/claim")) is not None:
                claim, self._taken[rank] = pb.Claim.FromString(data), number + 1
                self._open[name] = ClaimThroughLink(self._trainer, claim.cursor.length, claim.count)

    def _deliver(self) -> None:
        for name in [name for name, claim in self._open.items() if claim.answer.done()]:
            self._store.set(f"{name}/lease", self._open.pop(name).wait().SerializeToString())


class _ClaimThroughStore:
    def __init__(self, store: Any, key: str, timeout_seconds: float) -> None:
        self._store, self._key, self._timeout_seconds = store, key, timeout_seconds

    def wait(self) -> pb.Lease:
        deadline = Deadline(self._timeout_seconds)
        while (data := _take(self._store, self._key)) is None:
            if self._store.check([_CLOSED]):
                raise PeerError(_GONE)
            if not deadline.has_time_left(_why_waiting):
                raise deadline.expired(_why_waiting())
            time.sleep(_POLL_SECONDS)
        return pb.Lease.FromString(data)


def _why_waiting() -> str:
    return "the sampler needs rank 0 to hand out data, which it does once it has a SwarmSampler and a leader"


def _name_of(rank: int, number: int) -> str:
    return f"{rank}/{number}"


def _take(store: Any, key: str) -> bytes | None:
    """It never blocks, since other threads share the store's connection."""
    if not store.check([key]):
        return None
    data = bytes(store.get(key))
    store.delete_key(key)
    return data
