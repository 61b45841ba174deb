"""A peer's own part in rounds: its trainers' offers, and the attempts that it holds.

- An attempt is held from its plan until a leader's verdict, through any change of leader.
- An offer is not ready while a held attempt names its trainer and key, so one is settled before the next.
- Everything that a leader needs is in `hello()` and `report()`, so a new leader needs nothing from the old one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from averager import limits
from averager.swarm.effects import EndExchange, Refuse, ServeState, StartExchange
from averager.swarm.member.trainers import HostedKeeper, HostedTrainer
from averager.swarm.state import NodeState
from averager.wire import pb
from averager.wire.features import lack_of, needed_by
from averager.wire.history import advance_training
from averager.wire.manifests import paginate
from averager.wire.phases import is_first, is_last, next_phase
from averager.wire.vector import length_of

Slot = tuple[str, str]  # a trainer's id, and a key

_LONGEST_REASON = 1000


@dataclass(slots=True)
class _Pending:
    offer: pb.Offer
    manifest: Sequence[pb.TensorSpec]
    needs: set[str]  # features
    reason: str = ""  # what it waits for


@dataclass(slots=True)
class _Held:
    plan: pb.Plan
    progress: pb.Progress
    own: dict[Slot, int]  # the serials of this peer's contributions
    needs: set[str]  # features


class Member:
    def __init__(self, state: NodeState) -> None:
        self._clock, self._outbox, self._peers, _, self._ledger, _ = state
        self.trainers: dict[str, HostedTrainer] = {}
        self.keepers: dict[str, HostedKeeper] = {}
        self._pending: dict[Slot, _Pending] = {}
        self._held: dict[str, _Held] = {}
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

    def offer(self, offer: pb.Offer, manifest: Sequence[pb.TensorSpec] = ()) -> None:
        earlier = self._pending.get((offer.trainer, offer.key))
        if earlier and earlier.offer.serial == offer.serial:
            offer.failures = max(offer.failures, earlier.offer.failures)
        self.withdraw(offer.trainer, offer.key)
        has_room = self._make_room(offer)
        self._pending[offer.trainer, offer.key] = _Pending(offer, manifest, needed_by(offer))
        if not has_room:
            reason = f"A peer holds at most {limits.OFFERS_A_PEER} calls at once, whose offers take up to 2 MiB."
            self.refuse(offer.trainer, offer.key, pb.FAULT_PEER, reason)
        elif offer.HasField("step"):
            self.trainers[offer.trainer].info.training.history.CopyFrom(offer.step.history)
        self.changed = True

    def withdraw(self, trainer: str, key: str) -> None:
        if self._pending.pop((trainer, key), None) is None:
            return
        self.changed = True
        for held in self._holding((trainer, key)):
            if held.progress.stage != pb.STAGE_STAGED:  # the exchange must stop reading the trainer's tensors
                self._fail(held.plan, f"trainer {self.trainers[trainer].info.name!r} stopped waiting")

    # Inputs from the peer.

    def keep(self, keeper: pb.Keeper) -> None:
        """Adds a keeper, or replaces what it last said."""
        self.keepers.setdefault(keeper.id, HostedKeeper(keeper)).info = keeper
        self.changed = True

    def refuse(self, trainer: str, key: str, fault: pb.Fault.ValueType, reason: str) -> None:
        if pending := self._pending.get((trainer, key)):
            refusal = pb.Refusal(trainer=trainer, key=key, serial=pending.offer.serial, fault=fault, reason=reason)
            self._outbox.emit(Refuse(refusal))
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
            if reason := lack_of(pending.needs, leader):
                self.refuse(*slot, pb.FAULT_PEER, reason)
        for attempt, held in list(self._held.items()):
            if held.needs.difference(leader.features):
                self._on_verdict(pb.Verdict(attempt=attempt, reason="the new leader lacks a feature that it needs"))

    def on_progress(self, news: pb.Progress) -> None:
        """Adds to an attempt's progress, until it is staged or has failed. New flows alone cause no report."""
        held = self._held.get(news.attempt)
        if held and held.progress.stage == pb.STAGE_EXCHANGING:
            if news.flows:
                held.progress.ClearField("flows")
            held.progress.MergeFrom(news)
            held.progress.reason = news.reason[:_LONGEST_REASON]
            self.changed |= bool(news.stage or news.norms)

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
        return plan.attempt not in self._held and len(self._held) < limits.ATTEMPTS_A_PEER

    def is_unsettled(self, trainer: str, key: str) -> bool:
        return bool(self._holding((trainer, key)))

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
        peers, plans = self._peers, [held.plan for held in self._held.values()]
        hello = pb.Hello(peer=peers.me, term=peers.term, plans=plans, ledger=self._ledger, report=self.report())
        hello.furthest.extend(self._ledger.furthest)
        return hello

    def report(self) -> pb.Report:
        report = pb.Report(
            trainers=[trainer.info for trainer in self.trainers.values()],
            offers=[pending.offer for pending in self._pending.values()],
            attempts=[held.progress for held in self._held.values()],
            leaving=self.is_leaving,
            ledger=self._ledger if self._must_report_ledger else (),
            keepers=[keeper.info for keeper in self.keepers.values()],
        )
        self.changed = self._must_report_ledger = False
        for offer in report.offers:
            if self.is_unsettled(offer.trainer, offer.key):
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
            case "plan":
                self._on_plan(order.plan)
            case "verdict":
                self._on_verdict(order.verdict)
            case "refusal":
                self._on_refusal(order.refusal)
            case "waiting" if pending := self._pending.get((order.waiting.trainer, order.waiting.key)):
                pending.reason = order.waiting.reason
            case "describe":
                for pending in self._pending.values():
                    if pending.offer.digest == order.describe:
                        return [pb.Notice(manifest=page) for page in paginate(order.describe, pending.manifest)]
            case "wish":
                self._outbox.emit(ServeState(order.wish))
        return []

    def _on_plan(self, plan: pb.Plan) -> None:
        me = self._peers.me
        own = {(c.trainer, plan.key): c.serial for c in plan.contributions if c.peer == me.id and not c.is_keeper}
        held = self._held[plan.attempt] = _Held(plan, pb.Progress(attempt=plan.attempt), own, needed_by(plan))
        planned = self._planned_offers(held)
        if reason := lack_of(held.needs, me):
            self._fail(plan, "a feature that the plan needs is missing", reducer=me.id)
            for pending in planned:
                self.refuse(pending.offer.trainer, plan.key, pb.FAULT_PEER, reason)
        elif not all(share.peer in self._peers.roster for share in plan.shares):
            self._fail(plan, "a reducer is not in the roster")
        elif len(planned) < len(own) or not all(_fits(pending.offer, plan) for pending in planned):
            self._fail(plan, "a trainer stopped waiting")
        elif any(keeper.objects_to(plan) for keeper in self.keepers.values()):
            self._fail(plan, "the keeper has a later step")
        else:
            self._outbox.emit(StartExchange(plan))
            if is_last(plan.phase):
                self._sent |= own

    def _on_verdict(self, verdict: pb.Verdict) -> None:
        if (held := self._held.pop(verdict.attempt, None)) is None:
            return
        self.changed = True
        if verdict.commit:
            self._ledger.record(held.plan)
        # Others may have committed while this peer was cut off. Its offers then go again, with weight 0.
        deliver = verdict.commit and held.progress.stage == pb.STAGE_STAGED
        self._outbox.emit(EndExchange(held.plan, deliver))
        for keeper in self.keepers.values() if deliver else ():
            keeper.receive(held.plan)
        planned = self._planned_offers(held)
        if planned and not deliver:
            reason = verdict.reason or "it was committed while this peer was away"
            self._outbox.log(f"Round {held.plan.round} of run {held.plan.run!r} starts again: {reason}", warning=True)
        for pending in planned:
            offer, pending.reason = pending.offer, ""
            if not deliver:
                offer.failures = limits.after(offer.failures, limits.FAILURES)
            elif not is_last(offer.phase):
                offer.phase, offer.basis = next_phase(offer.phase), verdict.attempt
                offer.state = pb.OFFER_STATE_PREPARING
            else:
                del self._pending[offer.trainer, offer.key]
                if offer.HasField("step"):
                    # The report that drops the offer must show the new history, or a leader would see a stale head.
                    advance_training(self.trainers[offer.trainer].info.training, held.plan)
                self._sent.pop((offer.trainer, offer.key), None)

    def _on_refusal(self, refusal: pb.Refusal) -> None:
        pending = self._pending.get((refusal.trainer, refusal.key))
        if pending is None or pending.offer.serial != refusal.serial:
            return
        if refusal.fault != pb.FAULT_START_AGAIN or not is_first(pending.offer.phase):
            self.refuse(refusal.trainer, refusal.key, refusal.fault, refusal.reason)

    def _fail(self, plan: pb.Plan, reason: str, reducer: str = "") -> None:
        self.on_progress(pb.Progress(attempt=plan.attempt, stage=pb.STAGE_FAILED, reason=reason, reducer=reducer))
        self._outbox.emit(EndExchange(plan, commit=False))

    def _make_room(self, offer: pb.Offer) -> bool:
        """Drops skips when the peer is full: one on a key that is never used again would stay for ever."""
        if len(self._pending) >= limits.OFFERS_A_PEER:
            self._pending = {s: p for s, p in self._pending.items() if p.offer.state != pb.OFFER_STATE_SKIPPING}
        size = offer.ByteSize() + sum(pending.offer.ByteSize() for pending in self._pending.values())
        return len(self._pending) < limits.OFFERS_A_PEER and size <= limits.OFFER_BYTES_A_PEER

    def _planned_offers(self, held: _Held) -> list[_Pending]:
        """The offers that an attempt was planned for, less those withdrawn since."""
        found = [(self._pending.get(slot), serial) for slot, serial in held.own.items()]
        return [p for p, serial in found if p and (p.offer.serial, p.offer.phase) == (serial, held.plan.phase)]

    def _holding(self, slot: Slot) -> list[_Held]:
        return [held for held in self._held.values() if slot in held.own]


def _fits(offer: pb.Offer, plan: pb.Plan) -> bool:
    values = length_of(plan.shares)
    weight = next(contribution.weight for contribution in plan.contributions if contribution.trainer == offer.trainer)
    has_shape = (values, plan.exact_values, plan.reduction) == (offer.values, offer.exact_values, offer.reduction)
    return has_shape and weight in (0, offer.weight) and offer.state == pb.OFFER_STATE_READY
