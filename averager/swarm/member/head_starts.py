"""Exchanges that start under the leader's forecast, while the offers are still on their way to it.

- A forecast is started at most once, and only the offers whose values it sends name it. So the leader can tell from the
  offers alone whether the head start has summed what it would plan.
- A head start decides nothing, and is reported to nobody. Only a plan that confirms it makes it an attempt.
- Forecasts end with their leader.
"""

import copy
from collections.abc import Callable

from averager.swarm.effects import EndExchange, StartExchange
from averager.swarm.member.held import Held, HeldPlans, Slot
from averager.swarm.state import NodeState
from averager.wire import pb
from averager.wire.features import lack_of
from averager.wire.vector import geometry_of


class HeadStarts:
    def __init__(self, state: NodeState) -> None:
        self._outbox, self._peers = state.outbox, state.peers
        self.forecasts = HeldPlans()
        self._started: dict[str, list[pb.Offer]] = {}  # by attempt

    def on_offer(self, slot: Slot, ready_offer: Callable[[Slot], pb.Offer | None]) -> list[pb.Offer]:
        """Starts once all of this peer's trainers in a forecast have offered what it expects. Returns those offers."""
        for forecast in self.forecasts.naming(slot):
            offers = [offer for own in forecast.own if (offer := ready_offer(own)) and _fits(offer, forecast)]
            if len(offers) == len(forecast.own) and self._start(forecast, offers):
                return offers
        return []

    def on_lane(self, attempt: str) -> None:
        """A reducer without trainers has only this to go by."""
        if (forecast := self.forecasts.get(attempt)) and not forecast.own:
            self._start(forecast, [])

    def on_withdrawal(self, slot: Slot) -> None:
        for forecast in self.forecasts.naming(slot):
            if forecast.plan.attempt in self._started:
                self.drop(forecast.plan.attempt)

    def on_progress(self, news: pb.Progress) -> bool:
        """Returns whether offers have changed. After a failure the leader had better plan anew."""
        forecast = self.forecasts.get(news.attempt)
        if forecast is None or not forecast.advance(news):
            return False
        return news.stage == pb.STAGE_FAILED and self._disown(news.attempt)

    def confirm(self, attempt: str) -> tuple[pb.Progress | None, bool]:
        """How far it has come, or None if it has been dropped. Also whether it has started."""
        forecast = self.forecasts.pop(attempt)
        return forecast.progress if forecast else None, self._started.pop(attempt, None) is not None

    def drop(self, attempt: str) -> None:
        if forecast := self.forecasts.pop(attempt):
            self._disown(attempt)
            self._started.pop(attempt, None)
            self._outbox.emit(EndExchange(forecast.plan, commit=False))

    def drop_all(self) -> None:
        for forecast in list(self.forecasts):
            self.drop(forecast.plan.attempt)

    def _start(self, forecast: Held, offers: list[pb.Offer]) -> bool:
        knows_reducers = all(share.peer in self._peers.roster for share in forecast.plan.shares)
        if forecast.plan.attempt in self._started or not knows_reducers or lack_of(forecast.needs, self._peers.me):
            return False
        plan, by_trainer = copy.copy(forecast.plan), {offer.trainer: offer for offer in offers}
        for line in plan.contributions:
            if offer := by_trainer.get(line.trainer):
                line.serial, line.weight, offer.forecast = offer.serial, offer.weight, plan.attempt
        forecast.plan, self._started[plan.attempt] = plan, offers
        self._outbox.emit(StartExchange(plan))
        return True

    def _disown(self, attempt: str) -> bool:
        for offer in (offers := self._started.get(attempt, [])):
            offer.forecast = ""
        return bool(offers)


def _fits(offer: pb.Offer, forecast: Held) -> bool:
    has_dtype = offer.wire_dtype == forecast.own[offer.trainer, offer.key].wire_dtype
    return has_dtype and geometry_of(offer) == geometry_of(forecast.plan)
