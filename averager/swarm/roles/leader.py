"""The role of the one peer that keeps the roster and plans rounds.

- A leader holds nothing that its followers' reports cannot give the next one.
- Its term is at least as high as any that a follower has seen, and higher than its own last, so attempts' ids are new.
- It plans nothing while a peer of the last roster is still expected.
"""

import functools
from collections.abc import Callable

from averager import limits
from averager.swarm.effects import HangUp, Send, StreamId
from averager.swarm.election.rivals import Rivals
from averager.swarm.election.succession import succession_order
from averager.swarm.links.penalties import Penalties
from averager.swarm.links.speeds import Speeds
from averager.swarm.member.member import Member
from averager.swarm.membership.contacts import Contacts
from averager.swarm.membership.joining import Joining
from averager.swarm.membership.roster import PeerEntry, Roster
from averager.swarm.membership.runs import KeeperEntry, Run, TrainerEntry, TrainerRegistry
from averager.swarm.planning.attempts import Attempts
from averager.swarm.planning.chronicler import Chronicler
from averager.swarm.planning.forecasts import Forecasts
from averager.swarm.planning.heads import Heads
from averager.swarm.planning.leases import Leases
from averager.swarm.planning.mismatch import Mismatches
from averager.swarm.planning.plan_builder import PlanBuilder
from averager.swarm.planning.scheduler import Scheduler
from averager.swarm.planning.statistics import Statistics
from averager.swarm.planning.steering import steer
from averager.swarm.state import NodeState
from averager.swarm.state.pace import Pace
from averager.text import quoted
from averager.wire import pb
from averager.wire.checks import check_notice
from averager.wire.greetings import describe

_IDLE_KEYS_KEPT = 1024
_LINES_A_KEY = 4  # what its scheduler costs, beside its offers


class Leader:
    def __init__(self, state: NodeState, contacts: Contacts, joining: Joining, member: Member, gone: set[str]) -> None:
        self._clock, self._outbox, self._peers, self._ledger = state.clock, state.outbox, state.peers, state.ledger
        self._revocations, self._directives, self._chronicles = state.revocations, state.directives, state.chronicles
        self._peers.raise_term(limits.after(self._peers.term))
        self._clock.adopt_silence(self._clock.trusted_silence_seconds, is_trusted=True)
        self._member, self._pace = member, Pace(state.clock)
        self.roster = Roster(state, contacts, gone, succession_order)
        self.rivals = Rivals(state.clock, state.peers, contacts)
        self.runs: dict[str, Run] = {}
        self._trainers: dict[str, set[str]] = {}  # the ids in each
        self.statistics, self.speeds = Statistics(state.clock), Speeds()
        self._heads, self._chronicler = Heads(state), Chronicler(state.chronicles)
        self._leases = Leases(state.chronicles, lambda: joining.is_pending)
        self._registry = TrainerRegistry(self.roster, self._annotate, self._note_lost)
        self._peer_on: dict[StreamId, str] = {}
        self._penalties, self._mismatches = Penalties(state.clock, state.peers), Mismatches(state.clock, state.peers)
        builder = PlanBuilder(state, self.roster, self._penalties, self.speeds)
        self._forecasts = Forecasts(state.clock, self.roster, builder)
        self._attempts = Attempts(
            state, self.roster, self._penalties, self.speeds, self.statistics, self._forecasts, self._chronicler
        )
        self._new_scheduler = functools.partial(
            Scheduler, state, self._attempts, self._penalties, builder, self._mismatches, self.statistics
        )
        self._active: dict[tuple[str, str], Scheduler] = {}  # by run and key: those that have offers
        self._idle: dict[tuple[str, str], Scheduler] = {}
        self._admit(member.hello(), None, self._order_self)
        self.roster.announce()

    @property
    def leadership(self) -> pb.Leadership:
        return self.roster.leadership

    @property
    def reason(self) -> str:
        """What holds up every run, if anything does."""
        names = ", ".join(describe(peer) for peer in list(self.roster.expected.values())[:5])
        return names and f"this peer has taken over as leader, and waits to hear from {names}"

    @property
    def keepers(self) -> list[KeeperEntry]:
        return self._registry.keepers

    @property
    def all_runs(self) -> list[Run]:
        """With those that are only kept."""
        return self._registry.all_runs

    @property
    def busy_runs(self) -> set[str]:
        with_attempts = {attempt.plan.run for attempt in self._attempts.open.values()}
        return with_attempts | {name for name, run in self.runs.items() if run.is_busy}

    def waiting(self, entry: TrainerEntry) -> list[pb.Waiting]:
        """What a trainer was last told that its offers wait for."""
        told = {
            key: scheduler.explained.get((entry.id, offer.serial))
            for key, offer in entry.offers.items()
            if (scheduler := self._active.get((entry.trainer.run, key))) and offer.state != pb.OFFER_STATE_SKIPPING
        }
        return [pb.Waiting(trainer=entry.id, key=key, reason=reason) for key, reason in told.items() if reason]

    def on_notice(self, stream: StreamId, notice: pb.Notice) -> None:
        check_notice(notice, self._peer_on.get(stream, ""))
        if notice.HasField("hello") and stream not in self._peer_on and self._is_meant_for_leader(notice.hello):
            self._on_hello(stream, notice.hello)
        elif follower := self._follower_on(stream):
            self._on_notice(follower, notice)
        else:
            self._outbox.emit(HangUp(stream))

    def on_closed(self, stream: StreamId) -> None:
        if follower := self._follower_on(stream):
            self.roster.drop(follower.info.id, "closed its connection")
        self._peer_on.pop(stream, None)

    def update(self) -> bool:
        """Returns whether its orders to its own member call for another update."""
        if not self._pace.is_due():
            return False
        self.roster.followers[self._peers.me.id].take_report(self._member.report())
        self.roster.check()
        self._penalties.forget_gone(self.roster.followers)
        if self.roster.has_changed:
            self._forecasts.cancel_all()
        self._attempts.judge()
        self.roster.announce()
        if not self.roster.expected:
            before, self.runs = self._trainers, self._registry.runs()
            self._trainers = {name: {entry.id for entry in run.entries} for name, run in self.runs.items()}
            if self._trainers != before:
                self.statistics.keep_only(self._trainers)
                self._forecasts.cancel_all()
            for run in self.runs.values():
                self.statistics.note_able(run.name, run.is_able_to_move)
            self._schedule(ended_runs=before.keys() - self.runs.keys())
        reported = sum(1 + len(follower.report.offers) for follower in self.roster.followers.values())
        self._pace.pause_after(reported + _LINES_A_KEY * len(self._active))
        return self._member.changed

    def resign(self, last_order: pb.Order | None) -> None:
        """A leader that has stalled has no last order, and gives no verdict: another may lead by now."""
        if last_order is not None:
            self.roster.tell_changes()
            self._attempts.judge()
            self._attempts.abort_own("the leader is handing over")
            self.roster.broadcast(last_order)
        self._outbox.emit(*map(HangUp, self._peer_on))

    def _is_meant_for_leader(self, hello: pb.Hello) -> bool:
        """One that asks this peer for a tunnel was sent before it took over, and is for the last leader."""
        return hello.peer.id != self._peers.me.id and (bool(hello.carrier) or not hello.wants_tunnel)

    def _on_hello(self, stream: StreamId, hello: pb.Hello) -> None:
        if len({hello.peer.id, *self.roster.followers, *self.roster.expected}) > limits.PEERS:
            rejection = pb.Order(rejection=f"the swarm has {limits.PEERS:,} peers already, which is the limit")
            self._outbox.emit(Send(stream, rejection), HangUp(stream))
            return
        if hello.peer.id in self.roster.followers:
            self.roster.drop(hello.peer.id, "is connecting again", clean=True)
        self._peer_on[stream] = hello.peer.id
        if hello.term > self._peers.term:
            self._peers.raise_term(limits.after(hello.term))
        self._ledger.merge(hello.ledger)
        for furthest in hello.furthest:
            self._ledger.furthest.reach(furthest.run, furthest.history)
        for chronicle in hello.chronicles:
            self._chronicles.learn(chronicle)
        self._admit(hello, stream, lambda order: self._outbox.emit(Send(stream, order)))

    def _admit(self, hello: pb.Hello, stream: StreamId | None, send: Callable[[pb.Order], None]) -> None:
        now = self._clock.now
        self.roster.add(PeerEntry(hello.peer, hello.report, send, stream, joined_at=now, heard_at=now))
        self._attempts.adopt(hello.peer.id, list(hello.plans))

    def _on_notice(self, follower: PeerEntry, notice: pb.Notice) -> None:
        follower.heard_at = self._clock.now
        match notice.WhichOneof("kind"):
            case "report":
                follower.take_report(notice.report)
                self._ledger.merge(notice.report.ledger)
            case "manifest":
                self._mismatches.on_page(follower.info.id, notice.manifest)
            case "rival":
                self.rivals.sighted(notice.rival.leader)
            case "revocation":
                self._revocations.learn([notice.revocation])
            case "directive":
                self._directives.learn([notice.directive])
            case "farewell":
                self.roster.drop(follower.info.id, "shut down", clean=True)

    def _order_self(self, order: pb.Order) -> None:
        for notice in self._member.on_order(order):
            self._on_notice(self.roster.followers[self._peers.me.id], notice)

    def _follower_on(self, stream: StreamId) -> PeerEntry | None:
        follower = self.roster.followers.get(self._peer_on.get(stream, ""))
        return follower if follower and follower.stream == stream else None

    def _annotate(self, run: Run) -> None:
        self._heads.mark(run)
        steer(run, self._directives.controls_of(run.name))
        self._chronicler.share(run)
        self._leases.grant(run, self.runs.get(run.name))

    def _note_lost(self, entry: TrainerEntry) -> None:
        self.statistics.lost(entry.trainer.run, entry.name)
        if entry.host.info.standalone and entry.host.info.id in self.roster.followers:  # else its peer's loss is named
            self._outbox.record_failure(f"Lost: trainer {quoted(entry.name)}, which did not say that it was leaving")

    def _schedule(self, ended_runs: set[str]) -> None:
        under_way = {(attempt.plan.run, attempt.plan.key): attempt for attempt in self._attempts.open.values()}
        offered = {(run.name, key): run for run in self.runs.values() for e in run.entries for key in e.offers}
        for name in [name for name in self._active if name not in offered]:
            self._idle[name] = self._active.pop(name)
            self._idle[name].reset_timers()
        if ended_runs:  # a later run of the same name starts afresh
            self._idle = {name: scheduler for name, scheduler in self._idle.items() if name[0] not in ended_runs}
            self._mismatches.forget_manifests()
        while len(self._idle) > _IDLE_KEYS_KEPT:
            del self._idle[next(iter(self._idle))]
        for name, run in offered.items():
            if name not in self._active:
                self._active[name] = self._idle.pop(name) if name in self._idle else self._new_scheduler(name[1])
            self._active[name].update(run, under_way.get(name), self.runs)
        self._attempts.forget_aborted(unless=lambda name: name in self._active or name in self._idle)
