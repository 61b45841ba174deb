"""A trainer that a peer hosts, and what the leader has said of it."""

from dataclasses import dataclass

from averager.identity import invite_of, name_prefix
from averager.swarm.state import Clock
from averager.wire import pb


@dataclass(slots=True)
class HostedTrainer:
    info: pb.Trainer
    _deserted_at: float | None = None
    _head_status: pb.HeadStatus | None = None

    @property
    def head_status(self) -> pb.HeadStatus | None:
        """The leader's last one, unless the trainer's history has moved on since."""
        status = self._head_status
        return status if status and status.history_id == self.info.training.history.id else None

    def take_standing(self, standing: pb.Standing, now: float) -> bool:
        """Returns whether the next report differs."""
        info, self._head_status = self.info, standing.tally
        is_allowed = standing.name and standing.name.startswith(name_prefix(invite_of(info.id)))
        before = info.name, info.seniority, info.deserted_by
        after = standing.name if is_allowed else info.name, standing.seniority, standing.deserted_by
        info.name, info.seniority, info.deserted_by = after
        if not standing.deserted_by or self._deserted_at is None:
            self._deserted_at = now if standing.deserted_by else None
        return after != before

    def mark_deserted(self, by: str, now: float) -> None:
        if self._deserted_at is None:
            self.info.deserted_by, self._deserted_at = by, now

    def end_of_run(self, clock: Clock) -> str | None:
        """Why its run has ended, if it has. The peer times this, since the last leader may be the one that left."""
        if self._deserted_at is None or not clock.reached(self._deserted_at + self.info.patience_seconds):
            return None
        return (
            f"Run {self.info.run!r} has ended: trainer {self.info.deserted_by!r} left, too few remain for a "
            f"round, and nobody arrived within {self.info.patience_seconds:g} s."
        )
