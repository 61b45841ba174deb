"""One peer's whole state machine: a member, and one of three roles.

    seeker ──► follower ──► seeker
       └─────► leader ────► seeker

Whoever runs a node calls `advance(now)`, then any inputs (`on_…`, or the member's), then `step()`. It carries
out the returned effects in order, and does the same again at `deadline` if nothing happens before. An input that
raises `ProtocolError` has changed nothing, and its stream is to be closed.
"""

import itertools
from collections.abc import Callable, Sequence

from averager.identity import invite_of
from averager.swarm.effects import Effect, HangUp, Link
from averager.swarm.member.member import Member
from averager.swarm.membership.contacts import Answer, Cause, Contacts, Trouble
from averager.swarm.membership.joining import Joining
from averager.swarm.roles.follower import Follower
from averager.swarm.roles.leader import Leader
from averager.swarm.roles.seeker import Follow, Lead, Seeker
from averager.swarm.state.peers import View, describe, leads, revoked_reason
from averager.text import sentence
from averager.wire import pb
from averager.wire.checks import check_greeting, check_order


class Node:
    def __init__(
        self,
        me: pb.PeerInfo,
        join: Sequence[str],
        silence_seconds: float,
        now: float,
        is_genuine: Callable[[pb.Revocation], bool] | None = None,
    ) -> None:
        self.view = View(me, silence_seconds, is_genuine or (lambda _: False))
        self.banishment: pb.Refusal | None = None  # why it is out of the swarm for good
        self.member = Member(self.view)
        self._contacts = Contacts(self.view)
        self._joining = Joining(self.view, self._contacts, join)
        self._dialled_links = itertools.count(-1, -1)
        self._clock = now
        self.role: Seeker | Follower | Leader | None = None  # None once it has left
        self._seek()

    def advance(self, now: float) -> None:
        view = self.view
        gap, self._clock = now - self._clock, now
        view.now += min(gap, 2 * view.heartbeat_seconds)  # it wakes at every heartbeat, so more is a stall
        if gap > 3 * view.heartbeat_seconds and isinstance(self.role, Leader) and len(view.roster) > 1:
            view.note(f"This peer stalled for {gap:.1f} s, and checks whether it still leads", warning=True)
            self.role.resign(None)
            self._seek()

    def step(self) -> list[Effect]:
        view = self.view
        while self.role is not None:
            role = self.role
            view.wake_at = view.now + view.heartbeat_seconds
            self._joining.step()
            if (fault := self._joining.shut_out()) is not None:
                self.member.refuse_all(fault, sentence("; ".join(self._joining.troubles())))
            self.member.step()
            self._step_role(role)
            if self.role is role and not (isinstance(role, Leader) and self.member.changed):
                break
        if view.is_revoked(view.me.id):  # only now, so that a leader has passed it on
            self.banish(pb.FAULT_AUTH, revoked_reason(invite_of(view.me.id)))
        if self.banishment:
            self.member.refuse_all(self.banishment.fault, self.banishment.reason)
        effects, view.effects = view.effects, []
        return effects

    @property
    def deadline(self) -> float:
        return self._clock + self.view.wake_at - self.view.now

    def on_greeting(self, greeting: pb.Greeting) -> pb.Greeting | None:
        """Returns the answer, or None once this peer has left."""
        if self.role is None:
            return None
        check_greeting(greeting)
        self.view.learn(greeting.revocations)
        me = self.view.me
        if isinstance(self.role, Seeker) and me.unreachable_reason and greeting.callee == me.id:
            me.reachability, me.unreachable_reason = pb.REACHABILITY_UNCHECKED, ""  # this call got through
        answer = self._contacts.greeting()
        if greeting.callee in ("", me.id):
            self._look_for_rival(greeting)
            answer.cannot_dial_you = isinstance(self.role, Leader) and self.role.rivals.cannot_dial(greeting.peer.id)
        return answer

    def on_answer(self, address: str, answer: Answer, callee: str) -> None:
        self._contacts.record(address, answer)
        self.view.learn(answer.revocations)
        if isinstance(answer, Trouble):
            if answer.cause is Cause.INVITE:
                self.banish(pb.FAULT_AUTH, answer.reason)
            return
        if callee in ("", answer.peer.id):
            if leads(answer):
                answer.leadership.leader.address = address
            self._look_for_rival(answer)

    def on_notice(self, link: Link, notice: pb.Notice) -> None:
        if isinstance(self.role, Leader):
            self.role.on_notice(link, notice)
        elif not (isinstance(self.role, Follower) and self.role.on_notice(link, notice)):
            self.view.effects.append(HangUp(link))

    def on_order(self, link: Link, order: pb.Order) -> None:
        if isinstance(self.role, Follower) and self.role.tunnels.carry(link, order):
            return
        if (role := self._following_on(link)) is None:
            return
        check_order(order)
        role.on_order(order)
        if order.HasField("rejection"):
            self.banish(pb.FAULT_PEER, order.rejection)
        elif order.HasField("redirect"):
            self._seek(hint=order.redirect.leader.address)
        elif order.HasField("farewell"):
            self._seek(gone=role.leader.id)

    def on_closed(self, link: Link) -> None:
        if isinstance(self.role, Leader):
            self.role.on_closed(link)
        elif role := self._following_on(link):
            self.view.note_failure(f"The connection to the leader, {describe(role.leader)}, closed")
            self._seek()
        elif isinstance(self.role, Follower):
            self.role.tunnels.on_closed(link)

    def leave(self) -> None:
        if isinstance(self.role, Leader):
            self.role.resign(pb.Order(farewell=pb.Farewell()))
        elif isinstance(self.role, Follower):
            self.role.send(pb.Notice(farewell=pb.Farewell()))
            self.role.hang_up()
        self.role = None

    def banish(self, fault: pb.Fault.ValueType, reason: str) -> None:
        if self.banishment is None:
            self.banishment = pb.Refusal(fault=fault, reason=sentence(reason))
            self.view.note(f"This peer has left the swarm: {reason}", warning=True)
            self.leave()
            self.view.leadership = None
            self.view.set_roster([])

    def troubles(self) -> list[str]:
        """What is wrong with this peer's own connections."""
        if self.banishment:
            return [self.banishment.reason]
        role, found = self.role, self._joining.troubles()
        if isinstance(role, Seeker | Leader) and role.reason:
            found.insert(0, role.reason)
        elif isinstance(role, Follower) and self.view.leadership is None:
            found.insert(0, f"the leader, {describe(role.leader)}, is silent")
        return found

    def reasons(self, trainer: str) -> dict[str, str]:
        """What each of a trainer's offers waits for, by key."""
        troubles = self.troubles()
        return {
            key: "; ".join([reason, *troubles] if reason and self.view.leadership else troubles)
            or "waiting for the leader's plan"
            for key, reason in self.member.reasons(trainer).items()
        }

    @property
    def is_stranded(self) -> bool:
        """Whether there is no leader to be had just now."""
        role = self.role
        return role is None or (isinstance(role, Seeker) and (role.exhausted or len(self.view.roster) == 1))

    def _following_on(self, link: Link) -> Follower | None:
        """The fence: only the current leader's stream can give orders, whatever an older one still delivers."""
        return self.role if isinstance(self.role, Follower) and self.role.link == link else None

    def _step_role(self, role: Seeker | Follower | Leader) -> None:
        view = self.view
        if isinstance(role, Seeker):
            self._take_role(role.step())
        elif isinstance(role, Follower):
            is_alive = role.step()  # first, since even a revoked leader may pass the news on
            if view.is_revoked(role.leader.id) or view.is_revoked(role.next_hop):
                self._seek(gone=role.next_hop)
            elif not is_alive:
                view.note_failure(f"The leader, {describe(role.leader)}, was silent for {view.silence_seconds:g} s")
                self._seek(gone=role.leader.id)
        elif (superior := role.rivals.find_superior()) is not None:
            view.note(f"Yielding to {describe(superior.leader)}")
            role.resign(pb.Order(redirect=superior))
            self._take_role(Follow(superior.leader, superior.leader.address))
        elif (holder := role.roster.rightful_leader()) is not None:
            view.note(f"Handing over to {describe(holder)}, which holds the secret")
            role.resign(pb.Order(redirect=pb.Leadership(leader=holder)))
            self._seek(hint=holder.address)
        else:
            role.step()

    def _take_role(self, choice: Follow | Lead | None) -> None:
        if isinstance(choice, Follow):
            detour = f", which this peer cannot reach, through {choice.address}" if choice.carrier else ""
            self.view.note(f"Following {describe(choice.leader)}{detour}", warning=bool(choice.carrier))
            self.role = Follower(self.view, self.member, self._dialled_links, choice)
        elif isinstance(choice, Lead):
            self.role = Leader(self.view, self._contacts, self.member, choice.gone)
            self.view.note(f"Leading, in term {self.view.term}")

    def _seek(self, *, gone: str = "", hint: str = "") -> None:
        if isinstance(self.role, Follower):
            self.role.hang_up()
        self.role = Seeker(self.view, self._contacts, self._joining.addresses, gone=gone, hint=hint)

    def _look_for_rival(self, greeting: pb.Greeting) -> None:
        own, other = self.view.leadership, greeting.leadership
        if own is None or other.leader.id in ("", own.leader.id):
            return
        if isinstance(self.role, Leader):
            self.role.rivals.sighted(other.leader)
        elif isinstance(self.role, Follower):
            self.role.send(pb.Notice(rival=other))
