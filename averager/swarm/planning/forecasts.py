"""With each commit the leader tells the peers what it expects the key's next attempt to be.

Their chunks then leave as soon as their trainers are ready, and travel while the offers and the plan do. The round is
planned as any other. If that plan is the forecast, it takes the forecast's id, and its exchange is under way already.
Otherwise the forecast is cancelled.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from averager import limits
from averager.swarm.membership.roster import PeerEntry, Roster
from averager.swarm.planning.plan_builder import PlanBuilder, participants_of
from averager.swarm.state import Clock
from averager.wire import pb
from averager.wire.changes import expected_contributions
from averager.wire.features import HEAD_START, needed_by
from averager.wire.vector import geometry_of, length_of


@dataclass(frozen=True, slots=True)
class Forecast:
    plan: pb.Plan
    eligible: frozenset[str]  # the peers that could have had a share
    made_at: float


class Forecasts:
    def __init__(self, clock: Clock, roster: Roster, builder: PlanBuilder) -> None:
        self._clock, self._roster, self._builder = clock, roster, builder
        self._open: dict[tuple[str, str, int], Forecast] = {}  # by run, key and phase; the oldest first

    def announce(self, committed: pb.Plan, seconds: float, new_id: Callable[[], str]) -> None:
        """After an attempt that took this long, and before its verdict, upon which a trainer may offer at once."""
        if not self._is_worthwhile(committed):
            return
        plan = pb.Plan(run=committed.run, key=committed.key, phase=committed.phase, is_forecast=True)
        plan.round, plan.exact_values = limits.after(committed.round), committed.exact_values
        plan.result_dtype, plan.reduction = committed.result_dtype, committed.reduction
        plan.contributions.extend(expected_contributions(committed, plan.round))
        if not (eligible := self._builder.lay_out(plan, length_of(committed.shares), needed_by(committed), seconds)):
            return
        if len(self._open) >= limits.FORECASTS:
            self._cancel(next(iter(self._open)))
        plan.attempt = new_id()
        self._open[plan.run, plan.key, plan.phase] = Forecast(plan, eligible, self._clock.now)
        self._roster.send_plan(plan, participants_of(plan))

    def confirm(self, plan: pb.Plan, eligible: frozenset[str], offers: Sequence[pb.Offer]) -> Forecast | None:
        """Turns a new plan into the forecast's, if that has exchanged just these offers. Else it cancels that."""
        for name in [(plan.run, plan.key, phase) for phase in pb.Phase.values()]:
            if name in self._open and _senders_of(self._open[name].plan) != _senders_of(plan):
                self._cancel(name)
        if (forecast := self._open.get(name := (plan.run, plan.key, plan.phase))) is None:
            return None
        if not (eligible.issuperset(share.peer for share in forecast.plan.shares) and _is_met(forecast, plan, offers)):
            self._cancel(name)
            return None
        del self._open[name], plan.shares[:]
        plan.shares.extend(forecast.plan.shares)
        plan.attempt, plan.chunk_values, plan.was_forecast = forecast.plan.attempt, forecast.plan.chunk_values, True
        return forecast

    def cancel_all(self) -> None:
        for name in list(self._open):
            self._cancel(name)

    def _cancel(self, name: tuple[str, str, int]) -> None:
        plan = self._open.pop(name).plan
        order = pb.Order(verdict=pb.Verdict(attempt=plan.attempt))
        for peer in participants_of(plan):
            if follower := self._roster.followers.get(peer):
                follower.send(order)

    def _is_worthwhile(self, committed: pb.Plan) -> bool:
        """Many keys are used only once, and clipping needs the leader's caps before anything can be summed."""
        followers, peers = self._roster.followers, {contribution.peer for contribution in committed.contributions}
        if committed.round < 2 or committed.reduction == pb.REDUCTION_CLIPPED or len(peers) < 2:
            return False
        return peers <= followers.keys() and all(map(_knows_head_starts, followers.values()))


def _knows_head_starts(peer: PeerEntry) -> bool:
    return HEAD_START in peer.info.features and all(HEAD_START in trainer.features for trainer in peer.report.trainers)


def _is_met(forecast: Forecast, plan: pb.Plan, offers: Sequence[pb.Offer]) -> bool:
    """An offer that was counted before has weight 0 in the plan, and its own in the head start."""
    weights = {line.trainer: line.weight for line in plan.contributions}
    are_sent = all((o.forecast, o.weight) == (forecast.plan.attempt, weights[o.trainer]) for o in offers)
    return are_sent and geometry_of(plan) == geometry_of(forecast.plan)


def _senders_of(plan: pb.Plan) -> list[tuple[str, str, pb.WireDtype]]:
    return [(line.trainer, line.peer, line.wire_dtype) for line in plan.contributions]
