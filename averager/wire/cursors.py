"""How far a run has handed out each of its datasets."""

from collections.abc import Iterable

from averager import limits
from averager.wire import pb


def furthest(cursors: Iterable[pb.Cursor]) -> list[pb.Cursor]:
    """One for each dataset. If there are too many, the last ones count."""
    places: dict[int, tuple[int, int]] = {}
    for cursor in cursors:
        own = min(cursor.position, limits.COUNT), cursor.seed
        places[cursor.length] = max(places.pop(cursor.length, own), own)
    latest = list(places.items())[-limits.DATASETS :]
    return [pb.Cursor(length=length, position=position, seed=seed) for length, (position, seed) in latest]


def caught_up(cursor: pb.Cursor, others: Iterable[pb.Cursor]) -> pb.Cursor:
    """Itself, or a further one of its dataset."""
    return furthest([cursor, *(other for other in others if other.length == cursor.length)])[0]


def cursor_after(lease: pb.Lease) -> pb.Cursor:
    return pb.Cursor(length=lease.length, position=lease.stop, seed=lease.seed)


def set_claim(trainer: pb.Trainer, claim: pb.Claim) -> None:
    """In place of its last one for that dataset, whose cursor it keeps if that is further."""
    claim.cursor.CopyFrom(caught_up(claim.cursor, (other.cursor for other in trainer.claims)))
    claims = [*(other for other in trainer.claims if other.cursor.length != claim.cursor.length), claim]
    trainer.ClearField("claims")
    trainer.claims.extend(claims[-limits.DATASETS :])


def settled(claim: pb.Claim, lease: pb.Lease) -> pb.Claim:
    """What tells any later leader that the lease is taken."""
    return pb.Claim(cursor=cursor_after(lease), serial=claim.serial, ranks=claim.ranks)
