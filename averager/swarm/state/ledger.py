"""The record of commits that lets any peer, as leader, count a contribution at most once.

A trainer offers nothing new on a key until its last attempt has a verdict. So its last commit on each key is all
that is needed, however long it was away. A round's first phase of two counts nothing, and has an entry of its own.
"""

from collections.abc import Iterable, Iterator

from averager.swarm.state.furthest import FurthestHistories
from averager.wire import pb
from averager.wire.history import history_after
from averager.wire.phases import is_last

CAPACITY = 4096  # the least recently committed entries go first


class Ledger:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str, bool], pb.Counted] = {}
        self.furthest = FurthestHistories()

    def __iter__(self) -> Iterator[pb.Counted]:
        return iter(self._entries.values())

    def record(self, plan: pb.Plan) -> None:
        attempt, key, number, is_partial = plan.attempt, plan.key, plan.round, not is_last(plan.phase)
        self.merge(
            pb.Counted(trainer=c.trainer, key=key, serial=c.serial, attempt=attempt, round=number, p_phase=is_partial)
            for c in plan.contributions
            if not c.is_keeper
        )
        if plan.HasField("step"):
            self.furthest.replace(plan.run, history_after(plan))

    def merge(self, entries: Iterable[pb.Counted]) -> None:
        for entry in entries:
            slot = entry.trainer, entry.key, entry.p_phase
            known = self._entries.get(slot)
            if known is None or (entry.serial, entry.round) >= (known.serial, known.round):
                self._entries.pop(slot, None)
                self._entries[slot] = entry
        while len(self._entries) > CAPACITY:
            del self._entries[next(iter(self._entries))]

    def drop_impossible(self, offer: pb.Offer) -> None:
        """Serials only rise, so an entry beyond a trainer's offer is false. It would keep true ones from merging."""
        for slot in (offer.trainer, offer.key, False), (offer.trainer, offer.key, True):
            if slot in self._entries and self._entries[slot].serial > offer.serial:
                del self._entries[slot]

    def has_committed(self, plan: pb.Plan) -> bool:
        entries = (self._entries.get((c.trainer, plan.key, not is_last(plan.phase))) for c in plan.contributions)
        return any(entry is not None and entry.attempt == plan.attempt for entry in entries)

    def has_counted(self, trainer: str, key: str, serial: int) -> bool:
        entry = self._entries.get((trainer, key, False))
        return entry is not None and entry.serial == serial

    def has_basis_of(self, offer: pb.Offer) -> bool:
        entry = self._entries.get((offer.trainer, offer.key, True))
        return entry is not None and entry.attempt == offer.basis

    def knows(self, trainer: str) -> bool:
        return any(slot[0] == trainer for slot in self._entries)

    def last_round(self, trainer: str, key: str, *, is_partial: bool = False) -> int:
        entry = self._entries.get((trainer, key, is_partial))
        return 0 if entry is None else entry.round
