"""A peer's own part in rounds: its trainers' offers, and the attempts that it holds.

- An attempt is held from its plan until a leader's verdict, through any change of leader.
- An offer is not ready while a held attempt names its trainer and key, so one is settled before the next. But after
  a head start a first phase is handed over once it is staged, and the next one's offer waits only for its commit.
- Everything that a leader needs is in `hello()` and `report()`, so a new leader needs nothing from the old one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from averager import limits
from averager.swarm.effects import EndExchange, HandOver, Refuse, ServeState, StartExchange
from averager.swarm.member.head_starts import HeadStarts
from averager.swarm.member.held import Held, HeldPlans, Slot
from averager.swarm.member.trainers import HostedKeeper, HostedTrainer
from averager.swarm.state import NodeState
from averager.text import quoted
from averager.wire import pb
from averager.wire.cursors import set_claim
from averager.wire.features import CONTROLS, lack_of, needed_by
from averager.wire.history import advance_training
from averager.wire.manifests import paginate
from averager.wire.phases import is_first, is_last, next_phase
from averager.wire.vector import geometry_of


@dataclass(slots=True)
class _Pending:
    offer: pb.Offer
    manifest: Sequence[pb.TensorSpec]
    needs: set[str]  # features
    size_bytes: int
    reason: str = ""  # what it waits for
    has_lost_basis: bool = False  # the phase that was handed over has been aborted


class Member:
    def __init__(self, state: NodeState) -> None:
        self._clock, self._outbox, self._peers, self._ledger = state.clock, state.outbox, state.peers, state.ledger
        self._directives, self._chronicles = state.directives, state.chronicles
        self.trainers: dict[str, HostedTrainer] = {}
        self.keepers: dict[str, HostedKeeper] = {}
        self._pending: dict[Slot, _Pending] = {}
        self._held, self.head_starts = HeldPlans(), HeadStarts(state)
        self._sent: dict[Slot, int] = {}  # the last serial whose chunks left, until its mean is delivered
        self.is_leaving = False
        self._must_report_ledger = False
        self.changed = False  # since the last report

    # Inputs from trainers.

    def attach(self, trainer: pb.Trainer) -> None:
        self.trainers[trainer.id] = HostedTrainer(trainer)
        # A trainer that outlived its server may be the only one that knows of its last rounds.
        self._must_report_ledger |= self._ledger.knows(trainer.id)
        self.changed = True

    def pause(self, trainer: str, paused: bool) -> None:
        self.changed |= self.trainers[trainer].info.paused != paused
        self.trainers[trainer].info.paused = paused

    def depart(self, trainer: str) -> None:
        """Leaves cleanly. The trainer stays in `trainers` until a leader releases it."""
        for slot in [slot for slot in self._pending if slot[0] == trainer]:
            self.withdraw(*slot)
        self.trainers[trainer].info.leaving = self.changed = True

    def detach(self, trainer: str) -> None:
        if trainer in self.trainers:
            self.depart(trainer)
            del self.trainers[trainer]
            self._sent = {slot: serial for slot, serial in self._sent.items() if slot[0] != trainer}

    def publish(self, trainer: str, training: pb.Training) -> None:
        self.trainers[trainer].info.training.CopyFrom(training)
        self.changed = True

    def claim(self, trainer: str, claim: pb.Claim) -> None:
        set_claim(self.trainers[trainer].info, claim)
        self.changed = True

    def offer(self, offer: pb.Offer, manifest: Sequence[pb.TensorSpec] = ()) -> None:
        earlier = self._pending.get(slot := (offer.trainer, offer.key))
        if earlier and earlier.offer.serial == offer.serial:
            if earlier.has_lost_basis and offer.basis == earlier.offer.basis:
                self._ask_to_start_again(earlier.offer)
                return
            offer.failures = max(offer.failures, earlier.offer.failures)
        self.withdraw(*slot)
        offer.forecast, offer.awaits_basis, self.changed = "", False, True
        has_room = self._make_room(size_bytes := offer.ByteSize())
        self._pending[slot] = _Pending(offer, manifest, needed_by(offer), size_bytes)
        if not has_room:
            reason = f"A peer holds at most {limits.OFFERS_A_PEER} calls at once, whose offers take up to 2 MiB."
            self.refuse(*slot, pb.FAULT_PEER, reason)
            return
        if offer.HasField("step"):
            self.trainers[offer.trainer].info.training.history.CopyFrom(offer.step.history)
        for started in self.head_starts.on_offer(slot, self._ready_offer):
            if is_last(started.phase):  # the others may commit its values even if the plan never arrives here
                self._sent[started.trainer, started.key] = started.serial

    def withdraw(self, trainer: str, key: str) -> None:
        if self._pending.pop((trainer, key), None) is None:
            return
        self.changed = True
        self.head_starts.on_withdrawal((trainer, key))
        for held in self._held.naming((trainer, key)):
            if held.progress.stage != pb.STAGE_STAGED:  # the exchange must stop reading the trainer's tensors
                self._fail(held.plan, f"trainer {quoted(self.trainers[trainer].info.name)} stopped waiting")

    # Inputs from the peer.

    def keep(self, keeper: pb.Keeper) -> None:
        """Adds a keeper, or replaces what it last said."""
        self.keepers.setdefault(keeper.id, HostedKeeper(keeper)).info = keeper
        self.changed = True

    def refuse(self, trainer: str, key: str, fault: pb.Fault.ValueType, reason: str) -> None:
        if pending := self._pending.get((trainer, key)):
            self._end_call(pending.offer, fault, reason)
            self.withdraw(trainer, key)

    def refuse_all(self, fault: pb.Fault.ValueType, reason: str) -> None:
        for trainer, key in list(self._pending):
            self.refuse(trainer, key, fault, reason)

    def leave(self) -> None:
        self.is_leaving = self.changed = True

    def mark_deserted(self, by: str) -> None:
        """The next leader takes it back for each run that still has enough trainers."""
        for trainer in self.trainers.values():
            trainer.mark_deserted(by, self._clock.now)

    def drop_unsupported(self, leader: pb.PeerInfo) -> None:
        """Ends the offers and attempts that a leader lacks the features for, so that it is never sent them."""
        for slot, pending in list(self._pending.items()):
            is_steered = self._directives.controls_of(self.trainers[slot[0]].info.run) != pb.Controls()
            if reason := lack_of(pending.needs | {CONTROLS} if is_steered else pending.needs, leader):
                self.refuse(*slot, pb.FAULT_PEER, reason)
        for attempt in [held.plan.attempt for held in self._held if held.needs.difference(leader.features)]:
            self._on_verdict(pb.Verdict(attempt=attempt, reason="the new leader lacks a feature that it needs"))

    def on_progress(self, news: pb.Progress) -> None:
        """New flows alone cause no report."""
        if (held := self._held.get(news.attempt)) is None:
            self.changed |= self.head_starts.on_progress(news)
        elif held.advance(news):
            self.changed |= bool(news.stage or news.norms)
            if news.stage == pb.STAGE_STAGED and held.plan.was_forecast and not is_last(held.plan.phase):
                self._outbox.emit(HandOver(held.plan))
                for pending in self._planned_offers(held):
                    _await_next_phase(pending, held.plan)

    def on_lane_lost(self, attempt: str) -> None:
        """Its sender has given up. Under a forecast no verdict would follow, to free the exchange's memory."""
        if self.head_starts.forecasts.get(attempt):
            self.head_starts.drop(attempt)
            self.changed = True

    def update(self, *, is_stranded: bool) -> None:
        """Ends the calls of runs that have ended. One in an attempt first gets its verdict, if a leader can give it."""
        for trainer_id, trainer in self.trainers.items():
            if reason := trainer.end_of_run(self._clock):
                for key in self.reasons(trainer_id):
                    if is_stranded or not self.is_unsettled(trainer_id, key):
                        self.refuse(trainer_id, key, pb.FAULT_RUN_ENDED, reason)

    # Queries.

    @property
    def is_idle(self) -> bool:
        return not self._held

    def can_hold(self, plan: pb.Plan) -> bool:
        forecasts = self.head_starts.forecasts
        if self.holds(plan.attempt) or (forecasts.get(plan.attempt) and (plan.is_forecast or not plan.was_forecast)):
            return False
        return len(forecasts) < limits.FORECASTS if plan.is_forecast else len(self._held) < limits.ATTEMPTS_A_PEER

    def holds(self, attempt: str) -> bool:
        return self._held.get(attempt) is not None

    def knows(self, attempt: str) -> bool:
        return self.holds(attempt) or self.head_starts.forecasts.get(attempt) is not None

    def is_unsettled(self, trainer: str, key: str) -> bool:
        return bool(self._held.naming((trainer, key)))

    def serial_offered(self, trainer: str, key: str) -> int | None:
        pending = self._pending.get((trainer, key))
        return None if pending is None or pending.offer.state == pb.OFFER_STATE_SKIPPING else pending.offer.serial

    def maybe_counted(self, trainer: str, key: str, serial: int) -> bool:
        """An abort does not clear it: a peer that had staged and was then cut off may commit on its own side."""
        return self._sent.get((trainer, key)) == serial or self._ledger.has_counted(trainer, key, serial)

    def reasons(self, trainer: str) -> dict[str, str]:
        """What the leader last said that each of a trainer's offers waits for, by key."""
        own = {key: pending for (owner, key), pending in self._pending.items() if owner == trainer}
        return {key: pending.reason for key, pending in own.items() if pending.offer.state != pb.OFFER_STATE_SKIPPING}

    def hello(self) -> pb.Hello:
        peers, plans = self._peers, [held.plan for held in self._held]
        hello = pb.Hello(peer=peers.me, term=peers.term, plans=plans, ledger=self._ledger, report=self.report())
        hello.furthest.extend(self._ledger.furthest)
        hello.chronicles.extend(self._chronicles.latest())
        return hello

    def report(self) -> pb.Report:
        report = pb.Report(
            trainers=[trainer.info for trainer in self.trainers.values()],
            offers=[pending.offer for pending in self._pending.values()],
            attempts=[held.progress for held in self._held],
            leaving=self.is_leaving,
            ledger=self._ledger if self._must_report_ledger else (),
            keepers=[keeper.info for keeper in self.keepers.values()],
            is_heartbeat=not self.changed,
        )
        self.changed = self._must_report_ledger = False
        for offer in report.offers:
            if self.is_unsettled(offer.trainer, offer.key):
                offer.awaits_basis = self._ready_offer((offer.trainer, offer.key)) is not None
                offer.state = pb.OFFER_STATE_PLANNED
        return report

    # Inputs from the leader.

    def on_order(self, order: pb.Order) -> list[pb.Notice]:
        match order.WhichOneof("kind"):
            case "standing" if trainer := self.trainers.get(order.standing.trainer):
                if order.standing.released and trainer.info.leaving:
                    self.detach(trainer.info.id)
                else:
                    self.changed |= trainer.take_standing(order.standing, self._clock.now)
                    self._ledger.furthest.reach(trainer.info.run, order.standing.tally.head)
            case "standing" if keeper := self.keepers.get(order.standing.trainer):
                keeper.take_standing(order.standing)
            case "plan" if order.plan.is_forecast:
                self.head_starts.forecasts.add(Held.of(order.plan, self._peers.me.id))
            case "plan":
                self._on_plan(order.plan)
            case "verdict":
                self.head_starts.drop(order.verdict.attempt)
                self._on_verdict(order.verdict)
            case "refusal":
                self._on_refusal(order.refusal)
            case "waiting" if pending := self._pending.get((order.waiting.trainer, order.waiting.key)):
                pending.reason = order.waiting.reason
            case "describe":
                for pending in self._pending.values():
                    if pending.offer.digest == order.describe:
                        return [pb.Notice(manifest=page) for page in paginate(order.describe, pending.manifest)]
            case "chronicle":
                self._chronicles.learn(order.chronicle)
            case "wish":
                self._outbox.emit(ServeState(order.wish))
        return []

    def _on_plan(self, plan: pb.Plan) -> None:
        me = self._peers.me
        self._held.add(held := Held.of(plan, me.id))
        planned = self._planned_offers(held)
        so_far, has_started = self.head_starts.confirm(plan.attempt)
        if so_far and so_far.stage == pb.STAGE_FAILED:
            self.on_progress(so_far)
        elif reason := lack_of(held.needs, me):
            self._fail(plan, "a feature that the plan needs is missing", reducer=me.id)
            for pending in planned:
                self.refuse(pending.offer.trainer, plan.key, pb.FAULT_PEER, reason)
        elif not all(share.peer in self._peers.roster for share in plan.shares):
            self._fail(plan, "a reducer is not in the roster")
        elif len(planned) < len(held.own) or not all(_fits(pending.offer, held) for pending in planned):
            self._fail(plan, "a trainer stopped waiting")
        elif plan.was_forecast and so_far is None:
            self._fail(plan, "its head start was given up")
        elif any(keeper.objects_to(plan) for keeper in self.keepers.values()):
            self._fail(plan, "the keeper has a later step")
        else:
            if is_last(plan.phase):
                self._sent |= {slot: line.serial for slot, line in held.own.items()}
            if so_far and has_started:
                self.on_progress(so_far)
            else:
                self._outbox.emit(StartExchange(plan))

    def _on_verdict(self, verdict: pb.Verdict) -> None:
        if (held := self._held.pop(verdict.attempt)) is None:
            return
        self.changed = True
        if verdict.commit:
            self._ledger.record(held.plan)
            self._chronicles.record(held.plan)
        # Others may have committed while this peer was cut off. Its offers then go again, with weight 0.
        deliver = verdict.commit and held.progress.stage == pb.STAGE_STAGED
        self._outbox.emit(EndExchange(held.plan, deliver))
        if deliver:
            self._deliver(held.plan, self._planned_offers(held))
        else:
            self._offer_again(held, verdict.reason or "it was committed while this peer was away")

    def _offer_again(self, held: Held, reason: str) -> None:
        planned, ahead = self._planned_offers(held), self._offers_based_on(held)
        if planned or ahead:
            which = f"Round {held.plan.round} of run {quoted(held.plan.run)}"
            self._outbox.log(f"{which} starts again: {reason}", warning=True)
        for pending in planned:
            pending.offer.failures, pending.reason = limits.after(pending.offer.failures, limits.FAILURES), ""
        for pending in ahead:
            pending.has_lost_basis = True
            if pending.offer.state == pb.OFFER_STATE_READY:
                self._ask_to_start_again(pending.offer)

    def _deliver(self, plan: pb.Plan, planned: list[_Pending]) -> None:
        for keeper in self.keepers.values():
            keeper.receive(plan)
        for pending in planned:
            if not is_last(plan.phase):
                _await_next_phase(pending, plan)
                continue
            offer = pending.offer
            del self._pending[offer.trainer, offer.key]
            if offer.HasField("step"):
                # The report that drops the offer must show the new history, or a leader would see a stale head.
                advance_training(self.trainers[offer.trainer].info.training, plan)
            self._sent.pop((offer.trainer, offer.key), None)

    def _ask_to_start_again(self, offer: pb.Offer) -> None:
        """The offer stays, so that the next attempt waits for the trainer to make the first phase's again."""
        offer.state, self.changed = pb.OFFER_STATE_PREPARING, True
        self.head_starts.on_withdrawal((offer.trainer, offer.key))
        self._end_call(offer, pb.FAULT_START_AGAIN, "the first phase was aborted")

    def _end_call(self, offer: pb.Offer, fault: pb.Fault.ValueType, reason: str) -> None:
        refusal = pb.Refusal(trainer=offer.trainer, key=offer.key, serial=offer.serial, fault=fault, reason=reason)
        self._outbox.emit(Refuse(refusal))

    def _on_refusal(self, refusal: pb.Refusal) -> None:
        pending = self._pending.get((refusal.trainer, refusal.key))
        if pending is None or pending.offer.serial != refusal.serial:
            return
        if refusal.fault != pb.FAULT_START_AGAIN or not is_first(pending.offer.phase):
            self.refuse(refusal.trainer, refusal.key, refusal.fault, refusal.reason)

    def _fail(self, plan: pb.Plan, reason: str, reducer: str = "") -> None:
        self.on_progress(pb.Progress(attempt=plan.attempt, stage=pb.STAGE_FAILED, reason=reason, reducer=reducer))
        self._outbox.emit(EndExchange(plan, commit=False))

    def _make_room(self, size_bytes: int) -> bool:
        """Drops skips when the peer is full: one on a key that is never used again would stay for ever."""
        if len(self._pending) >= limits.OFFERS_A_PEER:
            self._pending = {s: p for s, p in self._pending.items() if p.offer.state != pb.OFFER_STATE_SKIPPING}
        size_bytes += sum(pending.size_bytes for pending in self._pending.values())
        return len(self._pending) < limits.OFFERS_A_PEER and size_bytes <= limits.OFFER_BYTES_A_PEER

    def _ready_offer(self, slot: Slot) -> pb.Offer | None:
        """One that is ready, or will be once the phase before is committed."""
        if (pending := self._pending.get(slot)) is None or pending.offer.state != pb.OFFER_STATE_READY:
            return None
        is_free = all(held.plan.attempt == pending.offer.basis for held in self._held.naming(slot))
        return pending.offer if is_free else None

    def _planned_offers(self, held: Held) -> list[_Pending]:
        """The offers that an attempt was planned for, less those withdrawn since."""
        return [pending for pending in self._calls_in(held) if pending.offer.phase == held.plan.phase]

    def _offers_based_on(self, held: Held) -> list[_Pending]:
        return [pending for pending in self._calls_in(held) if pending.offer.basis == held.plan.attempt]

    def _calls_in(self, held: Held) -> list[_Pending]:
        return [
            p for slot, line in held.own.items() if (p := self._pending.get(slot)) and p.offer.serial == line.serial
        ]


def _await_next_phase(pending: _Pending, plan: pb.Plan) -> None:
    offer, pending.reason = pending.offer, ""
    offer.phase, offer.basis, offer.forecast = next_phase(offer.phase), plan.attempt, ""
    offer.state = pb.OFFER_STATE_PREPARING


def _fits(offer: pb.Offer, held: Held) -> bool:
    plan, weight = held.plan, held.own[offer.trainer, offer.key].weight
    if offer.state != pb.OFFER_STATE_READY or geometry_of(offer) != geometry_of(plan):
        return False
    return (
        (offer.forecast, offer.weight) == (plan.attempt, weight) if plan.was_forecast else weight in (0, offer.weight)
    )
