"""Which of a run's histories is its head.

- It is the one of the latest era with the most samples, and on a tie the longest-standing trainer's.
- Before the first step it is the one that most trainers hold.
- Only one that the run's directive allows can be the head.
- While an organiser's keeper holds the run, only one of that keeper's origin can, and under another lineage only one
  that has come as far.
"""

from collections import Counter
from collections.abc import Sequence

from averager.identity import invite_of
from averager.swarm.membership.runs import Holder, Run
from averager.wire import pb
from averager.wire.history import allows, origin_of, rank_of, revised


class Ranking:
    def __init__(self, run: Run, directive: pb.Directive | None, furthest: Sequence[pb.History]) -> None:
        """Also gives each holder's `history` the origin and era that others know it by."""
        self.trainers = [entry for entry in run.entries if entry.replica.lineage]
        keepers = [keeper for keeper in run.keepers if keeper.replica.lineage]
        _complete_histories(self.trainers, keepers, furthest)
        trusted = [keeper for keeper in keepers if not invite_of(keeper.id)]
        if directive and any(keeper.history.era > directive.era for keeper in trusted):
            directive = None  # the keeper has followed a later one, which no peer could save
        self._directive, self._furthest = directive, furthest
        guardians = [keeper for keeper in trusted if allows(directive, keeper.history)]
        self.guardian = max(guardians, key=self._rank, default=None)
        holders: list[Holder] = [*self.trainers, *keepers]
        self._candidates = [h for h in holders if self._may_be_head(h.history, h.replica.lineage)]
        self.foremost = max(self._candidates, key=self._rank, default=None)  # of any lineage

    def head_of(self, lineage: bytes) -> pb.History | None:
        """With the origin and the era that its next step is to have."""
        candidates = [holder for holder in self._candidates if holder.replica.lineage == lineage]
        if not candidates:
            return None
        head = max(candidates, key=self._rank).history
        if not head.step:
            (chosen, _), *_ = votes_of(candidates)
            head = next(holder.history for holder in candidates if holder.history.id == chosen)
        kept = self.guardian.history if self.guardian and head.step else head
        return revised(head, origin=origin_of(kept), era=self._directive.era if self._directive else kept.era)

    def lost(self) -> pb.History | None:
        """The furthest history, if nobody holds it any more, and it could have been the head."""
        held = self.foremost.history if self.foremost else pb.History()
        further = (each for each in self._furthest if each.samples > held.samples and each.era >= held.era)
        return max((each for each in further if self._may_be_head(each, b"")), key=rank_of, default=None)

    def _may_be_head(self, history: pb.History, lineage: bytes) -> bool:
        if not allows(self._directive, history):
            return False
        if (guardian := self.guardian) is None:
            return True
        kept, is_same_lineage = guardian.history, lineage == guardian.replica.lineage
        if not history.origin:  # a trainer of the first release states none, and may just be ahead of the keeper
            return is_same_lineage
        is_same_run = history.origin == kept.origin and history.era == kept.era
        return is_same_run and (is_same_lineage or history.samples >= kept.samples)

    def _rank(self, holder: Holder) -> tuple[int, int]:
        era, samples = rank_of(holder.history)
        if self._directive:
            return era == self._directive.era, samples
        return era, samples


def votes_of(holders: Sequence[Holder]) -> list[tuple[bytes, int]]:
    """How many hold each history: the most first, and on a tie in the holders' order."""
    return Counter(holder.history.id for holder in holders).most_common()


def _complete_histories(trainers: Sequence[Holder], keepers: Sequence[Holder], furthest: Sequence[pb.History]) -> None:
    """The first release states no origin and era, and a keeper that rolls back raises the era of an old id."""
    stated = {
        trainer.replica.history.id: trainer.replica.history for trainer in trainers if trainer.replica.history.origin
    }
    vouched = {history.id: history for history in furthest if history.origin}
    vouched |= {keeper.replica.history.id: keeper.replica.history for keeper in keepers}
    for keeper in keepers:
        keeper.history = keeper.replica.history
    for trainer in trainers:
        own = trainer.history = trainer.replica.history
        known = vouched.get(own.id) or (own if own.origin else stated.get(own.id, own))
        if known != own and known.origin and known.era >= own.era:
            trainer.history = revised(own, origin=known.origin, era=known.era)
