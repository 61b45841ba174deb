"""Handing out a dataset's positions, each to one trainer.

The leader keeps no count of its own that matters. Trainers report how far their leases go, and each step's plan says
how far all leases went. So a new leader can hand out again only what nobody holds and no step has used.
"""

from collections.abc import Callable

from averager import limits
from averager.swarm.membership.runs import Run, TrainerEntry
from averager.swarm.state import Chronicles
from averager.wire import pb
from averager.wire.cursors import caught_up, cursor_after, furthest

_LEASES_A_RANK = 32  # in the first pass, so that little of it is still held when the second begins


class Leases:
    def __init__(self, chronicles: Chronicles, is_joining: Callable[[], bool]) -> None:
        self._chronicles, self._is_joining = chronicles, is_joining

    def grant(self, run: Run, before: Run | None) -> None:
        """`before` is the run at the leader's last look."""
        claims = [(entry, claim) for entry in run.entries for claim in entry.trainer.claims]
        known = self._chronicles.of(run.name, run.head)
        earlier = [*(known.content.cursors if known else ()), *(before.cursors if before else ())]
        run.cursors = furthest([*earlier, *(claim.cursor for _, claim in claims)])
        # The swarm that this peer is about to meet has an order of its own, and nobody can step before that.
        if claims and not (self._is_joining() and len(run.entries) < run.min_trainers):
            for entry, claim in claims:
                if claim.count and all(lease.serial != claim.serial for lease in entry.standing.leases):
                    _grant(run, entry, claim)


def _grant(run: Run, entry: TrainerEntry, claim: pb.Claim) -> None:
    cursor, count = caught_up(claim.cursor, run.cursors), claim.count
    start = min(cursor.position, limits.COUNT - count)
    if start < cursor.length:
        ranks = sum(max((c.ranks for c in other.trainer.claims), default=1) for other in run.entries)
        count = min(count, cursor.length // (_LEASES_A_RANK * max(ranks, run.min_trainers)) or 1)
    lease = pb.Lease(length=cursor.length, seed=cursor.seed, serial=claim.serial, start=start, stop=start + count)
    leases = [*(other for other in entry.standing.leases if other.length != lease.length), lease]
    entry.standing.ClearField("leases")
    entry.standing.leases.extend(leases[-limits.DATASETS :])
    run.cursors = furthest([*run.cursors, cursor_after(lease)])
