"""One peer's whole state machine: a member, and one of three roles.

    seeker ──► follower ──► seeker
       └─────► leader ────► seeker

Whoever runs a node calls `advance(now)`, then any inputs (`on_…`, or the member's), then `update()`. It carries out
the returned effects in order, and does the same again at `clock.deadline` if nothing happens before.

- An input that raises `ProtocolError` has changed nothing, and its stream is to be closed.
- Only the current leader's stream can give orders, whatever an older one still delivers.
- A node that has left, or is excluded, never takes a role again.
"""

import itertools
from collections.abc import Callable, Sequence

from averager.identity import invite_of
from averager.swarm.effects import Disconnect, Effect, HangUp, StreamId
from averager.swarm.election.succession import bid_against, holder_to_hand_over_to, should_replace
from averager.swarm.member.member import Member
from averager.swarm.membership.contacts import Contacts
from averager.swarm.membership.joining import Joining
from averager.swarm.roles.follower import Follower
from averager.swarm.roles.leader import Leader
from averager.swarm.roles.seeker import Follow, Lead, Seeker
from averager.swarm.state import Chronicles, Clock, Directives, KnownPeers, Ledger, NodeState, Outbox, Revocations
from averager.text import sentence
from averager.wire import pb
from averager.wire.checks import check_greeting
from averager.wire.greetings import Cause, DialFailure, GreetingResult, bare_greeting, describe, leads, revoked_reason


class Node:
    def __init__(
        self,
        me: pb.PeerInfo,
        join: Sequence[str],
        silence_seconds: float,
        now: float,
        is_genuine: Callable[[pb.Revocation | pb.SignedDirective], bool],
    ) -> None:
        self.clock = Clock(silence_seconds, now)
        self.outbox = Outbox(self.clock)
        self.peers = KnownPeers(me, self.clock, self.outbox)
        self.revocations, self.ledger = Revocations(self.outbox, is_genuine), Ledger()
        self.directives, self.chronicles = Directives(self.outbox, is_genuine), Chronicles(self.clock)
        self._state = NodeState(
            self.clock, self.outbox, self.peers, self.revocations, self.ledger, self.directives, self.chronicles
        )
        self.member = Member(self._state)
        self.exclusion: pb.Refusal | None = None  # why it is out of the swarm for good
        self._contacts = Contacts(self._state, self._greeting_for)
        self._joining = Joining(self._state, self._contacts, join)
        self._dialled_streams = itertools.count(-1, -1)
        self._last_followed = ""  # a leader's id
        self.role: Seeker | Follower | Leader | None = None  # None once it has left
        self._seek()

    @property
    def leadership(self) -> pb.Leadership | None:
        """The leader, while it is heard."""
        return self.role.leadership if self.role else None

    @property
    def is_stranded(self) -> bool:
        """Whether no leader can be found just now."""
        role = self.role
        return role is None or (isinstance(role, Seeker) and (role.exhausted or len(self.peers.roster) == 1))

    def advance(self, now: float) -> None:
        gap = self.clock.advance(now)
        if gap > 3 * self.clock.heartbeat_seconds and isinstance(self.role, Leader) and len(self.peers.roster) > 1:
            self.outbox.log(f"This peer stalled for {gap:.1f} s, and checks whether it still leads", warning=True)
            self.role.resign(None)
            self._seek()

    def update(self) -> list[Effect]:
        while (role := self.role) is not None:
            self.clock.wake_in(self.clock.heartbeat_seconds)
            self._joining.update()
            if (fault := self._joining.permanent_fault()) is not None:
                self.member.refuse_all(fault, sentence("; ".join(self._joining.troubles())))
            self.member.update(is_stranded=self.is_stranded)
            if not self._update_role(role) and self.role is role:
                break
        if self.revocations.is_revoked(self.peers.me.id):  # last, so that a revoked leader still passes it on
            self.exclude(pb.FAULT_AUTH, revoked_reason(invite_of(self.peers.me.id)))
        if self.exclusion:
            self.member.refuse_all(self.exclusion.fault, self.exclusion.reason)
        return self.outbox.take()

    def on_greeting(self, greeting: pb.Greeting) -> pb.Greeting | None:
        """Returns the answer, or None once this peer has left."""
        if self.role is None:
            return None
        check_greeting(greeting)
        self.revocations.learn(greeting.revocations)
        self.directives.learn(greeting.directives)
        me = self.peers.me
        if isinstance(self.role, Seeker) and greeting.callee == me.id:
            self.peers.forget_being_unreachable()  # this call got through
        elif isinstance(self.role, Seeker) and self.role.exhausted and greeting.HasField("leadership"):
            self._seek(hint=greeting.leadership.leader.address)  # a leader that its roster does not have
        answer = self._greeting_for("")
        if greeting.callee in ("", me.id):
            self._look_for_rival(greeting)
            answer.cannot_dial_you = isinstance(self.role, Leader) and self.role.rivals.cannot_dial(greeting.peer.id)
            if leads(greeting) and self._wants_to_replace(greeting.peer.id):
                answer.leadership.CopyFrom(bid_against(greeting.leadership, me))
        return answer

    def on_answer(self, address: str, answer: GreetingResult, callee: str) -> None:
        self._contacts.record(address, answer)
        self.revocations.learn(answer.revocations)
        if isinstance(answer, DialFailure):
            if answer.cause is Cause.INVITE:
                self.exclude(pb.FAULT_AUTH, answer.reason)
            return
        self.directives.learn(answer.directives)
        if callee in ("", answer.peer.id):
            if leads(answer):
                answer.leadership.leader.address = address
            self._look_for_rival(answer)

    def can_wait(self, notice: pb.Notice) -> bool:
        """Whether it needs no update of its own. A leader's updates would else grow with its followers' heartbeats."""
        return isinstance(self.role, Leader) and notice.report.is_heartbeat

    def on_notice(self, stream: StreamId, notice: pb.Notice) -> None:
        if isinstance(self.role, Leader):
            self.role.on_notice(stream, notice)
        elif not (isinstance(self.role, Follower) and self.role.on_notice(stream, notice)):
            self.outbox.emit(HangUp(stream))

    def on_order(self, stream: StreamId, order: pb.Order) -> None:
        if isinstance(self.role, Follower) and self.role.tunnels.carry(stream, order):
            return
        if (role := self._following_on(stream)) is None:
            return
        role.on_order(order)
        if order.HasField("rejection"):
            self.exclude(pb.FAULT_PEER, order.rejection)
        elif order.redirect.leader.id == self.peers.me.id and self._wants_to_replace(role.leader.id):
            role.hang_up()
            self._take_role(Lead(gone=set()))
        elif order.HasField("redirect"):
            self._seek(hint=order.redirect.leader.address)
        elif order.HasField("farewell"):
            self._seek(gone=role.leader.id)

    def on_closed(self, stream: StreamId) -> None:
        if isinstance(self.role, Leader):
            self.role.on_closed(stream)
        elif role := self._following_on(stream):
            self.outbox.record_failure(f"The connection to the leader, {describe(role.leader)}, closed")
            self._seek()
        elif isinstance(self.role, Follower):
            self.role.tunnels.on_closed(stream)

    def leave(self) -> None:
        if isinstance(self.role, Leader):
            self.role.resign(pb.Order(farewell=pb.Farewell()))
        elif isinstance(self.role, Follower):
            self.role.send(pb.Notice(farewell=pb.Farewell()))
            self.role.hang_up()
        self.role = None

    def exclude(self, fault: pb.Fault.ValueType, reason: str) -> None:
        if self.exclusion is None:
            self.exclusion = pb.Refusal(fault=fault, reason=sentence(reason))
            self.outbox.log(f"This peer has left the swarm: {reason}", warning=True)
            self.leave()
            self.peers.set_roster([])

    def halt(self, reason: str) -> None:
        """Stops as in a crash, with no farewell: after an unexpected failure its state cannot be trusted."""
        self.role, self.exclusion = None, self.exclusion or pb.Refusal(fault=pb.FAULT_PEER, reason=reason)

    def troubles(self) -> list[str]:
        """What is wrong with this peer's own connections."""
        if self.exclusion:
            return [self.exclusion.reason]
        role, found = self.role, self._joining.troubles()
        if isinstance(role, Seeker | Leader) and role.reason:
            found.insert(0, role.reason)
        elif isinstance(role, Follower) and role.leadership is None:
            found.insert(0, f"the leader, {describe(role.leader)}, is silent")
        return found

    def reasons(self, trainer: str) -> dict[str, str]:
        """What each of a trainer's offers waits for, by key."""
        troubles = self.troubles()
        return {
            key: "; ".join([reason, *troubles] if reason and self.leadership else troubles)
            or "waiting for the leader's plan"
            for key, reason in self.member.reasons(trainer).items()
        }

    def _greeting_for(self, callee: str) -> pb.Greeting:
        greeting = pb.Greeting(peer=self.peers.me, leadership=self.leadership, directives=self.directives.signed())
        greeting.revocations.extend(self.revocations.by_name.values())
        greeting.MergeFrom(bare_greeting(callee))
        return greeting

    def _wants_to_replace(self, leader_id: str) -> bool:
        if not isinstance(self.role, Follower) or self.role.leader.id != leader_id or self.member.is_leaving:
            return False
        return should_replace(self.peers.me, self.role.leader)

    def _following_on(self, stream: StreamId) -> Follower | None:
        return self.role if isinstance(self.role, Follower) and self.role.stream == stream else None

    def _update_role(self, role: Seeker | Follower | Leader) -> bool:
        """Returns whether the same role needs another update."""
        if isinstance(role, Seeker):
            choice = role.update()
            if peer := role.exited_during_stall():  # nobody is left to say whether they finished, which is likeliest
                self.member.mark_deserted(by=peer.name)
            self._take_role(choice)
        elif isinstance(role, Follower):
            is_alive = role.update()  # first, so that even a revoked leader is told, and passes it on
            if self.revocations.is_revoked(role.leader.id) or self.revocations.is_revoked(role.next_hop):
                self._seek(gone=role.next_hop)
            elif not is_alive:
                seconds = self.clock.silence_seconds
                self.outbox.record_failure(f"The leader, {describe(role.leader)}, was silent for {seconds:g} s")
                self._seek(gone=role.leader.id)
        elif superior := role.rivals.find_superior(role.leadership):
            self.outbox.log(f"Yielding to {describe(superior.leader)}")
            role.resign(pb.Order(redirect=superior))
            self._take_role(Follow(superior.leader, superior.leader.address))
        elif holder := holder_to_hand_over_to(self.peers.me, role.roster.followers.values(), self.clock):
            self.outbox.log(f"Handing over to {describe(holder)}, which holds the secret")
            role.resign(pb.Order(redirect=pb.Leadership(leader=holder)))
            self._seek(hint=holder.address)
        else:
            return role.update()
        return False

    def _take_role(self, choice: Follow | Lead | None) -> None:
        self.member.head_starts.drop_all()
        if isinstance(choice, Follow):
            detour = f", which this peer cannot reach, through {choice.address}" if choice.carrier else ""
            self.outbox.log(f"Following {describe(choice.leader)}{detour}", warning=bool(choice.carrier))
            if choice.leader.id == self._last_followed:
                # The leader lives, so it was the connection that died, as all do when this peer's address changes.
                self.outbox.emit(*map(Disconnect, self.peers.roster))
            self._last_followed = choice.leader.id
            self.role = Follower(self._state, self.member, self._dialled_streams, choice)
        elif isinstance(choice, Lead):
            self.role = Leader(self._state, self._contacts, self._joining, self.member, choice.gone)
            self.outbox.log(f"Leading, in term {self.peers.term}")

    def _seek(self, *, gone: str = "", hint: str = "") -> None:
        if isinstance(self.role, Follower):
            self.role.hang_up()
        self.member.head_starts.drop_all()
        self.role = Seeker(self._state, self._contacts, self._joining.addresses, gone, hint)

    def _look_for_rival(self, greeting: pb.Greeting) -> None:
        own, other = self.leadership, greeting.leadership
        if own is None or other.leader.id in ("", own.leader.id):
            return
        if isinstance(self.role, Leader):
            self.role.rivals.sighted(other.leader)
        elif isinstance(self.role, Follower):
            self.role.send(pb.Notice(rival=other))
