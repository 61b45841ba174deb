"""A peer's own part in rounds: its trainers, their offers, and the attempts that it holds.

- An attempt is held from its plan until a leader's verdict, through any change of leader.
- An offer is not ready while a held attempt names its trainer and key, so one is settled before the next.
- Everything that a leader needs is in `report()`, so a new leader needs nothing from the old one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from averager import limits
from averager.identity import invite_of, name_prefix
from averager.swarm.effects import EndExchange, PassWish, Refuse, StartExchange
from averager.swarm.links.shares import length_of
from averager.swarm.planning.heads import advance
from averager.swarm.state.peers import View
from averager.wire import pb
from averager.wire.manifests import paginate

Slot = tuple[str, str]  # a trainer's id, and a key

_LONGEST_REASON = 1000


@dataclass(slots=True)
class _Pending:
    offer: pb.Offer
    manifest: Sequence[pb.TensorSpec]
    reason: str = ""


@dataclass(slots=True)
class _Held:
    plan: pb.Plan
    progress: pb.Progress
    own: dict[Slot, int]  # the serials of this peer's contributions


class Member:
    def __init__(self, view: View) -> None:
        self._view = view
        self.trainers: dict[str, pb.Trainer] = {}
        self._pending: dict[Slot, _Pending] = {}
        self._held: dict[str, _Held] = {}
        self._sent: dict[Slot, int] = {}  # the last serial whose chunks left, until its mean is delivered
        self._deserted_at: dict[str, float] = {}
        self._leaving = False
        self._ledger_is_news = False
        self._tallies: dict[str, pb.HeadStatus] = {}
        self.changed = False  # since the last report

    # What trainers ask for.

    def attach(self, trainer: pb.Trainer) -> None:
        self.trainers[trainer.id] = trainer
        # One that outlived its server may be the only witness of its last rounds.
        self._ledger_is_news |= self._view.ledger.knows(trainer.id)
        self.changed = True

    def pause(self, trainer: str, paused: bool) -> None:
        self.changed |= self.trainers[trainer].paused != paused
        self.trainers[trainer].paused = paused

    def depart(self, trainer: str) -> None:
        """Leaves cleanly. The trainer stays in `trainers` until a leader has taken note."""
        for slot in [slot for slot in self._pending if slot[0] == trainer]:
            self.withdraw(*slot)
        self.trainers[trainer].leaving = self.changed = True

    def detach(self, trainer: str) -> None:
        if trainer in self.trainers:
            self.depart(trainer)
            del self.trainers[trainer]
            self._sent = {slot: serial for slot, serial in self._sent.items() if slot[0] != trainer}
            self._deserted_at.pop(trainer, None)
            self._tallies.pop(trainer, None)

    def publish(self, trainer: str, training: pb.Training) -> None:
        self.trainers[trainer].training.CopyFrom(training)
        self.changed = True

    def offer(self, offer: pb.Offer, manifest: Sequence[pb.TensorSpec] = ()) -> None:
        earlier = self._pending.get((offer.trainer, offer.key))
        if earlier and earlier.offer.serial == offer.serial:
            offer.failures = max(offer.failures, earlier.offer.failures)
        self.withdraw(offer.trainer, offer.key)
        has_room = self._make_room(offer)
        self._pending[offer.trainer, offer.key] = _Pending(offer, manifest)
        if not has_room:
            reason = f"A peer holds at most {limits.OFFERS_A_PEER} calls at once, whose offers take up to 2 MiB."
            self.refuse(offer.trainer, offer.key, pb.FAULT_PEER, reason)
        elif offer.HasField("step"):
            self.trainers[offer.trainer].training.history.CopyFrom(offer.step.history)
        self.changed = True

    def withdraw(self, trainer: str, key: str) -> None:
        if self._pending.pop((trainer, key), None) is None:
            return
        self.changed = True
        for held in self._holding((trainer, key)):
            if held.progress.stage != pb.STAGE_STAGED:
                self.failed(held.plan.attempt, f"trainer {self.trainers[trainer].name!r} stopped waiting")
                self._view.effects.append(EndExchange(held.plan, commit=False))  # its tensors may change now

    def refuse(self, trainer: str, key: str, fault: pb.Fault.ValueType, reason: str) -> None:
        if pending := self._pending.get((trainer, key)):
            refusal = pb.Refusal(trainer=trainer, key=key, serial=pending.offer.serial, fault=fault, reason=reason)
            self._view.effects.append(Refuse(refusal))
            self.withdraw(trainer, key)

    def refuse_all(self, fault: pb.Fault.ValueType, reason: str) -> None:
        for trainer, key in list(self._pending):
            self.refuse(trainer, key, fault, reason)

    def leave(self) -> None:
        self._leaving = self.changed = True

    # What the exchange tells.

    def staged(self, attempt: str) -> None:
        if progress := self._exchanging(attempt):
            progress.stage = pb.STAGE_STAGED
            self.changed = True

    def failed(self, attempt: str, reason: str, reducer: str = "", bad_sender: str = "", bad_reducer: str = "") -> None:
        if progress := self._exchanging(attempt):
            progress.stage, progress.reason, progress.reducer = pb.STAGE_FAILED, reason[:_LONGEST_REASON], reducer
            progress.bad_sender, progress.bad_reducer = bad_sender, bad_reducer
            self.changed = True

    def reduced(self, attempt: str, norms: Iterable[float]) -> None:
        if progress := self._exchanging(attempt):
            progress.norms[:] = norms
            self.changed = True

    def measured(self, attempt: str, flows: Iterable[pb.Flow]) -> None:
        """Flows ride on the next report, and are not worth one of their own."""
        if progress := self._exchanging(attempt):
            del progress.flows[:]
            progress.flows.extend(flows)

    # What others ask.

    @property
    def is_idle(self) -> bool:
        return not self._held

    def can_hold(self, plan: pb.Plan) -> bool:
        return plan.attempt not in self._held and len(self._held) < limits.ATTEMPTS_A_PEER

    def is_unsettled(self, trainer: str, key: str) -> bool:
        return bool(self._holding((trainer, key)))

    def tally(self, trainer: str) -> pb.HeadStatus | None:
        """The leader's last tally, unless the trainer's history has moved on since."""
        tally = self._tallies.get(trainer)
        return tally if tally and tally.history_id == self.trainers[trainer].training.history.id else None

    def serial_offered(self, trainer: str, key: str) -> int | None:
        pending = self._pending.get((trainer, key))
        return None if pending is None or pending.offer.state == pb.OFFER_STATE_SKIPPING else pending.offer.serial

    def maybe_counted(self, trainer: str, key: str, serial: int) -> bool:
        """An abort does not clear it: a peer that had staged and was then cut off may commit on its own side."""
        return self._sent.get((trainer, key)) == serial or self._view.ledger.has_counted(trainer, key, serial)

    def reasons(self, trainer: str) -> dict[str, str]:
        """The leader's last word on what each of a trainer's offers waits for, by key."""
        return {
            key: pending.reason
            for (owner, key), pending in self._pending.items()
            if owner == trainer and pending.offer.state != pb.OFFER_STATE_SKIPPING
        }

    def hello(self) -> pb.Hello:
        view, plans = self._view, [held.plan for held in self._held.values()]
        return pb.Hello(peer=view.me, term=view.term, plans=plans, ledger=view.ledger, report=self.report())

    def report(self) -> pb.Report:
        self.changed = False
        report = pb.Report(
            trainers=self.trainers.values(),
            offers=[pending.offer for pending in self._pending.values()],
            attempts=[held.progress for held in self._held.values()],
            leaving=self._leaving,
            ledger=self._view.ledger if self._ledger_is_news else (),
        )
        self._ledger_is_news = False
        for offer in report.offers:
            if self.is_unsettled(offer.trainer, offer.key):
                offer.state = pb.OFFER_STATE_PLANNED
        return report

    def step(self) -> None:
        """Ends deserted runs. The peer keeps this timer, since the one that left may have been the last leader."""
        for trainer_id, since in self._deserted_at.items():
            trainer = self.trainers[trainer_id]
            if self._view.reached(since + trainer.patience_seconds):
                reason = (
                    f"Run {trainer.run!r} has ended: trainer {trainer.deserted_by!r} left, too few remain for a "
                    f"round, and nobody arrived within {trainer.patience_seconds:g} s."
                )
                for key in self.reasons(trainer_id):
                    if not self.is_unsettled(trainer_id, key):
                        self.refuse(trainer_id, key, pb.FAULT_RUN_ENDED, reason)

    # What the leader orders.

    def on_order(self, order: pb.Order) -> list[pb.Notice]:
        match order.WhichOneof("kind"):
            case "standing":
                self._on_standing(order.standing)
            case "plan":
                self._on_plan(order.plan)
            case "verdict":
                self._on_verdict(order.verdict)
            case "refusal":
                self._on_refusal(order.refusal)
            case "waiting" if pending := self._pending.get((order.waiting.trainer, order.waiting.key)):
                pending.reason = order.waiting.reason
            case "describe":
                return self._describe(order.describe)
            case "wish":
                self._view.effects.append(PassWish(order.wish))
        return []

    def _on_standing(self, standing: pb.Standing) -> None:
        trainer = self.trainers.get(standing.trainer)
        if trainer is None:
            return
        if standing.released and trainer.leaving:
            self.detach(trainer.id)
            return
        self._tallies[trainer.id] = standing.tally
        name = (
            standing.name
            if standing.name and standing.name.startswith(name_prefix(invite_of(trainer.id)))
            else trainer.name
        )
        told = name, standing.seniority, standing.deserted_by
        self.changed |= told != (trainer.name, trainer.seniority, trainer.deserted_by)
        trainer.name, trainer.seniority, trainer.deserted_by = told
        if standing.deserted_by:
            self._deserted_at.setdefault(trainer.id, self._view.now)
        else:
            self._deserted_at.pop(trainer.id, None)

    def _on_plan(self, plan: pb.Plan) -> None:
        own = {(c.trainer, plan.key): c.serial for c in plan.contributions if c.peer == self._view.me.id}
        held = self._held[plan.attempt] = _Held(plan, pb.Progress(attempt=plan.attempt), own)
        planned = self._planned_offers(held)
        is_dialable = all(share.peer in self._view.roster for share in plan.shares)
        if len(planned) == len(own) and is_dialable and all(_fits(pending.offer, plan) for pending in planned):
            self._view.effects.append(StartExchange(plan))
            if plan.phase != pb.PHASE_P:
                self._sent |= own
        else:
            self.failed(plan.attempt, "a trainer stopped waiting")
            self._view.effects.append(EndExchange(plan, commit=False))

    def _on_verdict(self, verdict: pb.Verdict) -> None:
        held = self._held.pop(verdict.attempt, None)
        if held is None:
            return
        self.changed = True
        if verdict.commit:
            self._view.ledger.record(held.plan)
        # Others may have committed while this peer was cut off. Its offers then go again, with weight 0.
        deliver = verdict.commit and held.progress.stage == pb.STAGE_STAGED
        self._view.effects.append(EndExchange(held.plan, deliver))
        planned = self._planned_offers(held)
        if planned and not deliver:
            reason = verdict.reason or "it was committed while this peer was away"
            self._view.note(f"Round {held.plan.round} of run {held.plan.run!r} starts again: {reason}", warning=True)
        for pending in planned:
            offer, pending.reason = pending.offer, ""
            if not deliver:
                offer.failures = limits.after(offer.failures, limits.FAILURES)
            elif offer.phase == pb.PHASE_P:
                offer.phase, offer.basis, offer.state = pb.PHASE_Q, verdict.attempt, pb.OFFER_STATE_PREPARING
            else:
                del self._pending[offer.trainer, offer.key]
                if offer.HasField("step"):
                    # In the report that drops the offer, so that no leader ever takes the old head for current.
                    advance(self.trainers[offer.trainer].training, held.plan)
                self._sent.pop((offer.trainer, offer.key), None)

    def _on_refusal(self, refusal: pb.Refusal) -> None:
        pending = self._pending.get((refusal.trainer, refusal.key))
        if pending is None or pending.offer.serial != refusal.serial:
            return
        if refusal.fault != pb.FAULT_START_AGAIN or pending.offer.phase == pb.PHASE_Q:
            self.refuse(refusal.trainer, refusal.key, refusal.fault, refusal.reason)

    def _describe(self, digest: bytes) -> list[pb.Notice]:
        for pending in self._pending.values():
            if pending.offer.digest == digest:
                return [pb.Notice(manifest=page) for page in paginate(digest, pending.manifest)]
        return []

    def _make_room(self, offer: pb.Offer) -> bool:
        """A skip on a key that nobody uses again would stay for ever."""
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

    def _exchanging(self, attempt: str) -> pb.Progress | None:
        held = self._held.get(attempt)
        return held.progress if held and held.progress.stage == pb.STAGE_EXCHANGING else None


def _fits(offer: pb.Offer, plan: pb.Plan) -> bool:
    values = length_of(plan.shares)
    weight = next(contribution.weight for contribution in plan.contributions if contribution.trainer == offer.trainer)
    has_shape = (values, plan.exact_values, plan.reduction) == (offer.values, offer.exact_values, offer.reduction)
    return has_shape and weight in (0, offer.weight) and offer.state == pb.OFFER_STATE_READY
