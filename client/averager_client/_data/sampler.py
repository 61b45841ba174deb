"""An endless order of a dataset's samples, which a run's trainers share out."""

import functools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from torch.utils.data import Sampler

from averager import limits
from averager.config.values import parse_count
from averager.errors import ConfigError
from averager.wire import pb
from averager.wire.features import LEASES
from averager_client._data.across_ranks import ClaimRelay, StoreClaims
from averager_client._data.leases import ClaimThroughLink, PendingClaim
from averager_client._data.shuffle import indices_at
from averager_client._rounds.averager import Averager
from averager_client._rounds.context import TrainerContext

logger = logging.getLogger("averager")

_FIRST_COUNT, _LARGEST_COUNT = 256, 2**16
_SECONDS_A_LEASE = 10.0  # enough to ride out a change of leader, and little to lose with a trainer


class SwarmSampler(Sampler[int]):
    """Shuffled indices without end. No two trainers of a run get the same one until all have been handed out.

    Args:
        length: The dataset's. Trainers that give the same length share it out.
        averager: The run to draw for. With a `process_group`, every rank makes a sampler, and gets samples of its own.
    """

    def __init__(self, length: int, averager: Averager) -> None:
        if not isinstance(averager, Averager):
            raise ConfigError(f"averager must be an Averager, found {type(averager).__name__}.")
        self._draws = _supply_of(averager._trainer).draws_from(parse_count(length, "length", limits.DATASET_LENGTH))

    def __iter__(self) -> Iterator[int]:
        """Goes on where the last iterator stopped."""
        return iter(self._draws.next_index, None)


class EpochSampler(Sampler[int]):
    """The same indices for a framework, in epochs of whole batches. Each is about this rank's part of one pass."""

    def __init__(self, length: int, batch_size: int, ranks: int, trainer: Callable[[], TrainerContext | None]) -> None:
        """A framework may start its loader before it has an optimizer. An epoch without a trainer is empty."""
        self._length, self._trainer = length, trainer
        self._count = -(-length // (batch_size * ranks)) * batch_size

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        if trainer := self._trainer():
            draws = _supply_of(trainer).draws_from(self._length)
            yield from (draws.next_index() for _ in range(self._count))


class _Draws:
    """One process's indices of one dataset. The next lease is claimed once half of the last is used."""

    def __init__(self, length: int, claim: Callable[[int], PendingClaim]) -> None:
        self._length, self._claim = length, claim
        self._indices: list[int] = []  # the next one last
        self._leased, self._leased_at = 0, 0.0
        self._next: PendingClaim | None = None
        self._own_lease: pb.Lease | None = None  # the last in an order of its own, while the swarm hands out none
        self._lock = threading.Lock()

    def next_index(self) -> int:
        with self._lock:
            if self._next is None and len(self._indices) <= self._leased // 2:
                self._next = self._claim(self._count_to_claim())
            if self._next and not self._indices:
                self._take(self._next)
            return self._indices.pop()

    def _count_to_claim(self) -> int:
        if not self._leased:
            return _FIRST_COUNT
        rate = (self._leased - len(self._indices)) / max(time.monotonic() - self._leased_at, 1e-3)
        return max(min(round(rate * _SECONDS_A_LEASE), 4 * self._leased, _LARGEST_COUNT), _FIRST_COUNT)

    def _take(self, claim: PendingClaim) -> None:
        lease, self._next = claim.wait(), None
        lease = lease if lease.start < lease.stop else self._next_own_lease()
        positions = range(lease.start, lease.stop)[:_LARGEST_COUNT]
        self._indices = list(indices_at(positions, self._length, lease.seed))[::-1]
        self._leased, self._leased_at = len(positions), time.monotonic()

    def _next_own_lease(self) -> pb.Lease:
        if (last := self._own_lease) is None:
            last = pb.Lease(seed=secrets.randbits(63))
            logger.warning(
                "Nobody hands out this run's data, so this trainer shuffles it by itself, and may draw what others "
                "do. The leader and any server need the feature %r.",
                LEASES,
            )
        self._own_lease = pb.Lease(seed=last.seed, start=last.stop, stop=last.stop + _FIRST_COUNT)
        return self._own_lease


class _Supply:
    """All of a process's samplers draw from this, so one that is made anew for each epoch wastes nothing."""

    def __init__(self, trainer: TrainerContext) -> None:
        ranks = trainer.ranks
        self._draws: dict[int, _Draws] = {}
        self._claim: Callable[[int, int], PendingClaim] = functools.partial(ClaimThroughLink, trainer)
        if ranks and ranks.rank:
            self._claim = StoreClaims(ranks.store, ranks.rank, trainer.timeout_seconds).claim
        elif ranks:
            trainer.on_leaving.callback(ClaimRelay(ranks.store, ranks.size, trainer).stop)

    def draws_from(self, length: int) -> _Draws:
        if length not in self._draws:
            if len(self._draws) >= limits.DATASETS:
                raise ConfigError(f"A trainer can draw from {limits.DATASETS} datasets, and this would be one more.")
            self._draws[length] = _Draws(length, functools.partial(self._claim, length))
        return self._draws[length]


def _supply_of(trainer: TrainerContext) -> _Supply:
    if not isinstance(trainer.supply, _Supply):
        trainer.supply = _Supply(trainer)
    return trainer.supply
