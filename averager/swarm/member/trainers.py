"""The trainers and keepers that a peer hosts, and what the leader has said of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from averager.identity import invite_of, name_prefix
from averager.swarm.state import Clock
from averager.text import quoted
from averager.wire import pb
from averager.wire.cursors import settled
from averager.wire.history import history_after, rank_of


@dataclass(slots=True)
class HostedTrainer:
    info: pb.Trainer
    _leases: Sequence[pb.Lease] = ()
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
        self._leases = standing.leases
        granted = [(claim, lease) for claim in info.claims if claim.count and (lease := self.lease_for(claim))]
        for claim, lease in granted:
            claim.CopyFrom(settled(claim, lease))
        return after != before or bool(granted)

    def lease_for(self, claim: pb.Claim) -> pb.Lease | None:
        name = claim.cursor.length, claim.serial
        return next((lease for lease in self._leases if (lease.length, lease.serial) == name), None)

    def mark_deserted(self, by: str, now: float) -> None:
        if self._deserted_at is None:
            self.info.deserted_by, self._deserted_at = by, now

    def end_of_run(self, clock: Clock) -> str | None:
        """Why its run has ended, if it has. The peer times this, since the last leader may be the one that left."""
        if self._deserted_at is None or self.info.training.waits_when_alone:
            return None
        if not clock.reached(self._deserted_at + self.info.patience_seconds):
            return None
        return (
            f"Run {quoted(self.info.run)} has ended: trainer {quoted(self.info.deserted_by)} left, too few remain "
            f"for a round, and nobody arrived within {self.info.patience_seconds:g} s."
        )


@dataclass(slots=True)
class HostedKeeper:
    info: pb.Keeper
    _head_status: pb.HeadStatus | None = None

    @property
    def head_status(self) -> pb.HeadStatus | None:
        """The leader's last one, unless the keeper's history has moved on since."""
        status = self._head_status
        return status if status and status.history_id == self.info.history.id else None

    def take_standing(self, standing: pb.Standing) -> None:
        self._head_status = standing.tally

    def objects_to(self, plan: pb.Plan) -> bool:
        """An organiser's keeper does to a step from behind it, which a leader plans while its report is on the way."""
        is_ahead = rank_of(self.info.history) > rank_of(plan.step.history)
        return self._is_sent_step(plan) and is_ahead and not invite_of(self.info.id)

    def receive(self, plan: pb.Plan) -> None:
        """The next report must show the step, or the keeper would seem to be behind until its disk has it."""
        if self._is_sent_step(plan) and plan.step.history.id == self.info.history.id:
            self.info.history.CopyFrom(history_after(plan))

    def _is_sent_step(self, plan: pb.Plan) -> bool:
        return plan.HasField("step") and any(c.trainer == self.info.id for c in plan.contributions)
