"""Whom the rounds of one key wait for.

- A trainer that misses a round is not waited for until it is back.
- After one miss it is waited for again at once, so that a slow trainer still gets rounds.
- Each further miss in a row doubles the number of rounds until it is waited for again.
"""

from dataclasses import dataclass

_LONGEST_BACKOFF_DOUBLINGS = 6


@dataclass(slots=True)
class _Record:
    misses: int = 0
    away: bool = False
    excused_through: int = 0  # a round's number


class Attendance:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def expects(self, trainer: str, round_number: int) -> bool:
        record = self._records.get(trainer)
        return record is None or (not record.away and round_number > record.excused_through)

    def is_away(self, trainer: str) -> bool:
        return trainer in self._records and self._records[trainer].away

    def missed(self, trainer: str) -> None:
        record = self._records.setdefault(trainer, _Record())
        record.misses += 1
        record.away = True

    def attended(self, trainer: str, round_number: int) -> None:
        record = self._records.get(trainer)
        if record is None:
            return
        if record.away:
            record.away = False
            record.excused_through = round_number + 2 ** min(record.misses - 1, _LONGEST_BACKOFF_DOUBLINGS) - 1
        elif round_number > record.excused_through:
            del self._records[trainer]

    def keep_only(self, trainers: set[str]) -> None:
        self._records = {trainer: record for trainer, record in self._records.items() if trainer in trainers}
