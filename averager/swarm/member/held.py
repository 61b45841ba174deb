"""The plans that a peer holds, and which of its trainers' calls each names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from averager.wire import pb
from averager.wire.features import needed_by

Slot = tuple[str, str]  # a trainer's id, and a key

_LONGEST_REASON = 1000


@dataclass(slots=True, eq=False)
class Held:
    plan: pb.Plan
    progress: pb.Progress
    own: dict[Slot, pb.Contribution]  # those of this peer's trainers
    needs: set[str]  # features

    @classmethod
    def of(cls, plan: pb.Plan, me: str) -> Self:
        own = {(c.trainer, plan.key): c for c in plan.contributions if c.peer == me and not c.is_keeper}
        return cls(plan, pb.Progress(attempt=plan.attempt), own, needed_by(plan))

    def advance(self, news: pb.Progress) -> bool:
        """Adds to the progress, and returns whether it has. Staged and failed are final."""
        if self.progress.stage != pb.STAGE_EXCHANGING:
            return False
        if news.flows:
            self.progress.ClearField("flows")
        self.progress.MergeFrom(news)
        self.progress.reason = news.reason[:_LONGEST_REASON]
        return True


class HeldPlans:
    def __init__(self) -> None:
        self._by_attempt: dict[str, Held] = {}
        self._by_slot: dict[Slot, list[Held]] = {}

    def __len__(self) -> int:
        return len(self._by_attempt)

    def __iter__(self) -> Iterator[Held]:
        return iter(self._by_attempt.values())

    def get(self, attempt: str) -> Held | None:
        return self._by_attempt.get(attempt)

    def naming(self, slot: Slot) -> Sequence[Held]:
        return tuple(self._by_slot.get(slot, ()))

    def add(self, held: Held) -> None:
        self._by_attempt[held.plan.attempt] = held
        for slot in held.own:
            self._by_slot.setdefault(slot, []).append(held)

    def pop(self, attempt: str) -> Held | None:
        if held := self._by_attempt.pop(attempt, None):
            for slot in held.own:
                self._by_slot[slot].remove(held)
                if not self._by_slot[slot]:
                    del self._by_slot[slot]
        return held
