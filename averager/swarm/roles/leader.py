"""The role of the one peer that keeps the roster and plans rounds.

A leader holds nothing that its followers' reports cannot give the next one.
"""

from collections.abc import Callable

from averager import limits
from averager.swarm.effects import HangUp, Link, Send
from averager.swarm.election.rivals import Rivals
from averager.swarm.links.penalties import Penalties
from averager.swarm.links.speeds import Speeds
from averager.swarm.member.member import Member
from averager.swarm.membership.contacts import Contacts
from averager.swarm.membership.roster import Roster, Seat
from averager.swarm.membership.runs import Entry, Register, Run
from averager.swarm.planning.attempts import Attempts
from averager.swarm.planning.heads import tally_run
from averager.swarm.planning.mismatch import Mismatches
from averager.swarm.planning.plan_builder import Drafter
from averager.swarm.planning.readiness import KeyRecord
from averager.swarm.planning.scheduler import Review, Tools
from averager.swarm.planning.statistics import Statistics
from averager.swarm.state.peers import View, describe
from averager.wire import pb
from averager.wire.checks import check_notice

_IDLE_SEQUENCES_KEPT = 1024


class Leader:
    def __init__(self, view: View, contacts: Contacts, member: Member, gone: set[str]) -> None:
        view.term, view.silence_seconds = limits.after(view.term), view.trusted_silence_seconds
        self._view = view
        self._member = member
        self.roster = Roster(view, contacts, gone)
        self.rivals = Rivals(view, contacts)
        self.runs: dict[str, Run] = {}
        self._register = Register(self.roster, tally_run)
        self._peer_on: dict[Link, str] = {}
        self.statistics = Statistics(view)
        self.speeds = Speeds()
        penalties = Penalties(view)
        drafter = Drafter(view, self.roster, penalties, self.speeds)
        self._attempts = Attempts(view, self.roster, penalties, self.speeds, self.statistics)
        self._tools = Tools(view, self._attempts, penalties, drafter, Mismatches(view), self.statistics)
        self._active: dict[tuple[str, str], KeyRecord] = {}  # by run and key
        self._idle: dict[tuple[str, str], KeyRecord] = {}
        self._run_names: set[str] = set()
        self._admit(member.hello(), None, self._order_self)
        self.roster.announce()

    def on_notice(self, link: Link, notice: pb.Notice) -> None:
        check_notice(notice, self._peer_on.get(link, ""))
        if notice.HasField("hello") and link not in self._peer_on and notice.hello.peer.id != self._view.me.id:
            self._on_hello(link, notice.hello)
        elif follower := self._follower_on(link):
            self._on_notice(follower, notice)
        else:
            self._view.effects.append(HangUp(link))

    def on_closed(self, link: Link) -> None:
        if follower := self._follower_on(link):
            self.roster.drop(follower.info.id, "closed its connection")
        self._peer_on.pop(link, None)

    def step(self) -> None:
        self.roster.followers[self._view.me.id].report = self._member.report()
        self.roster.check()
        self._tools.penalties.forget_gone(self.roster.followers)
        self._attempts.judge()
        self.roster.announce()
        if not self.roster.expected:
            self.runs = self._register.runs()
            self.statistics.keep_only({name: {entry.id for entry in run.entries} for name, run in self.runs.items()})
            self._review_sequences()

    def resign(self, last_order: pb.Order | None) -> None:
        """Without a last order the leader has stalled, and leaves every verdict to those that did not."""
        if last_order is not None:
            self.roster.tell_changes()
            self._attempts.judge()
            self._attempts.abort_own("the leader is handing over")
            self.roster.broadcast(last_order)
        self._view.effects += [HangUp(link) for link in self._peer_on]

    def _on_hello(self, link: Link, hello: pb.Hello) -> None:
        if len({hello.peer.id, *self.roster.followers, *self.roster.expected}) > limits.PEERS:
            rejection = pb.Order(rejection=f"the swarm has {limits.PEERS:,} peers already, which is the limit")
            self._view.effects += Send(link, rejection), HangUp(link)
            return
        if hello.peer.id in self.roster.followers:
            self.roster.drop(hello.peer.id, "is connecting again", clean=True)
        self._peer_on[link] = hello.peer.id
        if hello.term > self._view.term:
            self._view.term = limits.after(hello.term)
        self._view.ledger.merge(hello.ledger)
        self._admit(hello, link, lambda order: self._view.effects.append(Send(link, order)))

    def _admit(self, hello: pb.Hello, link: Link | None, send: Callable[[pb.Order], None]) -> None:
        now = self._view.now
        self.roster.add(Seat(hello.peer, hello.report, send, link, joined_at=now, heard_at=now))
        self._attempts.adopt(hello.peer.id, list(hello.plans))

    def _on_notice(self, follower: Seat, notice: pb.Notice) -> None:
        follower.heard_at = self._view.now
        match notice.WhichOneof("kind"):
            case "report":
                follower.report = notice.report
                self._view.ledger.merge(notice.report.ledger)
            case "manifest":
                self._tools.mismatches.on_page(follower.info.id, notice.manifest)
            case "rival":
                self.rivals.sighted(notice.rival.leader)
            case "revocation":
                self._view.learn([notice.revocation])
            case "farewell":
                self.roster.drop(follower.info.id, "shut down", clean=True)

    def _order_self(self, order: pb.Order) -> None:
        for notice in self._member.on_order(order):
            self._on_notice(self.roster.followers[self._view.me.id], notice)

    def _follower_on(self, link: Link) -> Seat | None:
        follower = self.roster.followers.get(self._peer_on.get(link, ""))
        return follower if follower and follower.link == link else None

    def _review_sequences(self) -> None:
        under_way = {(attempt.plan.run, attempt.plan.key): attempt for attempt in self._attempts.open.values()}
        offered = {(run.name, key): run for run in self.runs.values() for e in run.entries for key in e.offers}
        for name in [name for name in self._active if name not in offered]:
            self._idle[name] = self._active.pop(name)
            self._idle[name].restart_clocks()
        if ended := self._run_names - self.runs.keys():  # a run that takes up the name later starts afresh
            self._idle = {name: sequence for name, sequence in self._idle.items() if name[0] not in ended}
        self._run_names = set(self.runs)
        while len(self._idle) > _IDLE_SEQUENCES_KEPT:
            del self._idle[next(iter(self._idle))]

        for name, run in offered.items():
            if name not in self._active:
                self._active[name] = self._idle.pop(name) if name in self._idle else KeyRecord()
            Review(self._tools, run, name[1], self._active[name], list(self.runs)).decide(under_way.get(name))

    def waiting(self, entry: Entry) -> list[pb.Waiting]:
        """What a trainer was last told that its offers wait for."""
        told = {
            key: sequence.explained.get((entry.id, offer.serial))
            for key, offer in entry.offers.items()
            if (sequence := self._active.get((entry.trainer.run, key))) and offer.state != pb.OFFER_STATE_SKIPPING
        }
        return [pb.Waiting(trainer=entry.id, key=key, reason=reason) for key, reason in told.items() if reason]

    @property
    def reason(self) -> str:
        """What holds up every run, if anything does."""
        names = ", ".join(describe(peer) for peer in list(self.roster.expected.values())[:5])
        return names and f"this peer has taken over as leader, and waits to hear from {names}"
