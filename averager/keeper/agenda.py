"""Which chore a keeper does next. It only decides, and remembers how earlier ones went."""

import math
from collections import defaultdict
from dataclasses import dataclass

from averager import limits
from averager.store import Contents
from averager.store.budget import journal_fullness
from averager.wire import pb
from averager.wire.history import rank_of

_LONGEST_UNFOLDED = 64  # steps
_FULLNESS_TO_FOLD = 1 / 3  # the journal has outgrown its snapshot
_FULLNESS_TO_GIVE_UP_FOLDING = 2 / 3  # this machine is slower than the run
_SECONDS_BETWEEN_CORRECTIONS = 600.0  # of drift, since each costs a volunteer a snapshot's upload
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 300.0


@dataclass(frozen=True)
class Obey:
    directive: pb.Directive


@dataclass(frozen=True)
class Fetch:
    request: pb.StateRequest
    status: pb.HeadStatus


@dataclass(frozen=True)
class Fold:
    pass


Chore = Obey | Fetch | Fold


@dataclass
class Backoff:
    failures: int = 0  # in a row
    until: float = -math.inf

    def fail(self, now: float) -> None:
        self.until = now + min(_SHORTEST_PAUSE_SECONDS * 2 ** min(self.failures, 20), _LONGEST_PAUSE_SECONDS)
        self.failures += 1


class Agenda:
    def __init__(self) -> None:
        self.is_fold_wanted = self.has_drifted = False
        self.obeyed_era = 0  # or tried to
        self.unfoldable_id = b""  # of a snapshot on which the steps have failed
        self.disk, self.donors = Backoff(), defaultdict[str, Backoff](Backoff)
        self._fetched_at = -math.inf
        self._known_tables: set[int] = set()

    def next_chore(
        self,
        contents: Contents,
        own: pb.History,
        status: pb.HeadStatus | None,
        directive: pb.Directive | None,
        now: float,
    ) -> Chore | None:
        """`own` is the keeper's history with the steps that it has not written yet."""
        if now < self.disk.until:
            return None
        if directive and contents.chain and directive.era > max(contents.head.era, self.obeyed_era):
            return Obey(directive)
        is_outdated = status and directive and status.head.era < directive.era  # the leader has yet to hear of it
        if status and not is_outdated and (fetch := self._next_fetch(contents, own, status, now)):
            return fetch
        is_long = len(contents.journal) >= _LONGEST_UNFOLDED or journal_fullness(contents) >= _FULLNESS_TO_FOLD
        is_idle = status and status.has_no_trainers and own.id == contents.head.id  # so the next newcomer need not wait
        is_due = is_long or is_idle or self.is_fold_wanted
        return Fold() if self.can_fold(contents) and contents.journal and is_due else None

    def can_fold(self, contents: Contents) -> bool:
        return any(base.is_foldable and base.history.id != self.unfoldable_id for base in contents.chain[:1])

    def note_step(self, step: pb.Step) -> None:
        """The snapshot may lack a table, such as a frozen tensor that has begun to change. A fold finds out."""
        if not self._known_tables.issuperset(step.tables) and len(self._known_tables) < limits.TABLES:
            self._known_tables.update(step.tables)
            self.is_fold_wanted = True

    def note_fetched(self, now: float, *, has_new_snapshot: bool) -> None:
        self.disk = Backoff()
        self.donors.clear()
        if has_new_snapshot:
            self._fetched_at, self.has_drifted, self.unfoldable_id = now, False, b""

    def _next_fetch(self, contents: Contents, own: pb.History, status: pb.HeadStatus, now: float) -> Fetch | None:
        rested = [donor for donor in status.donors if now >= self.donors.get(donor.trainer, Backoff()).until]
        if not rested or is_of_other_origin(own, status):
            return None
        donor = min(rested, key=lambda donor: self.donors.get(donor.trainer, Backoff()).failures)
        request = pb.StateRequest(donor=donor, head=status.head, knows_lr_scale=True)
        # Every other try goes through the leader, which may reach a donor that this peer cannot.
        request.via_leader = self.donors.get(donor.trainer, Backoff()).failures % 2 == 1
        if not contents.chain or (not donor.is_keeper and self._needs_new_snapshot(contents, status, now)):
            return Fetch(request, status)
        request.since.CopyFrom(contents.head)
        return Fetch(request, status) if status.head.id != own.id and rank_of(status.head) >= rank_of(own) else None

    def _needs_new_snapshot(self, contents: Contents, status: pb.HeadStatus, now: float) -> bool:
        base, limit = contents.chain[0], _FULLNESS_TO_GIVE_UP_FOLDING if self.can_fold(contents) else _FULLNESS_TO_FOLD
        is_due = self.has_drifted and now >= self._fetched_at + _SECONDS_BETWEEN_CORRECTIONS
        is_unfit = base.lineage != status.lineage or base.history.id == self.unfoldable_id
        return is_due or is_unfit or journal_fullness(contents) >= limit


def is_of_other_origin(own: pb.History, status: pb.HeadStatus) -> bool:
    """A leader lets that be the head only if this keeper is a volunteer's, or another keeper holds it."""
    return bool(own.origin and status.head.origin) and own.origin != status.head.origin
