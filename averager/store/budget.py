"""How much a store keeps. docs/keeping.md states the bound that follows."""

from collections.abc import Sequence

from averager.store.contents import Contents
from averager.store.records import Record

Periods = Sequence[tuple[int, int]]  # each one's seconds, and how many of the latest keep their first snapshot

KEEPERS_PERIODS: Periods = (3600, 2), (24 * 3600, 3)

_NEWEST_SNAPSHOTS = 2  # so that a damaged one has another to fall back to
_SMALLEST_JOURNAL_BYTES = 192 * 2**20
_SNAPSHOTS_A_JOURNAL = 3
_STEPS_WHILE_FETCHING = 8
_MOST_STEPS = 2048


def surplus(contents: Contents, periods: Periods) -> list[Record]:
    """The records to delete. A period without a snapshot does not count, so a pause in the run ages nothing."""
    snapshots = contents.snapshots
    kept = {*contents.chain, *snapshots[-_NEWEST_SNAPSHOTS:]}
    for seconds, count in periods:
        firsts = {snapshot.saved_at // seconds: snapshot for snapshot in reversed(snapshots)}
        kept.update(firsts[period] for period in sorted(firsts)[-count:])
    size_bytes, limit_bytes = 0, journal_limit_bytes(contents)
    others = [record for record in reversed(contents.records) if record.parent and record not in kept]
    for step in [*contents.journal, *others][:_MOST_STEPS]:
        size_bytes += step.size_bytes
        if size_bytes <= limit_bytes:
            kept.add(step)
    return [record for record in contents.records if record not in kept]


def journal_limit_bytes(contents: Contents) -> int:
    """Before the first snapshot only the steps tell how large the model is."""
    if contents.chain:
        return max(_SNAPSHOTS_A_JOURNAL * contents.chain[0].size_bytes, _SMALLEST_JOURNAL_BYTES)
    return max([_SMALLEST_JOURNAL_BYTES, *(_STEPS_WHILE_FETCHING * step.size_bytes for step in contents.records)])


def journal_fullness(contents: Contents) -> float:
    """The part of the limit that the head's own steps take. These are never deleted."""
    return max(contents.journal_bytes / journal_limit_bytes(contents), len(contents.journal) / _MOST_STEPS)
