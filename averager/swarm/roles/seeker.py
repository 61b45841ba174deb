"""The role of a peer without a leader: it walks down the line of succession, or its join addresses.

It follows the first peer that says it leads, or else, through a tunnel, a leader that only others can reach.
It takes the lead itself only when
- no peer before it in the line answers,
- nobody it asked still hears a leader, and
- somebody has said so, or nobody else answers at all.
"""

from collections.abc import Sequence
from typing import NamedTuple

from averager.identity import may_speak_for
from averager.swarm.election.succession import succession_order
from averager.swarm.membership.contacts import Contacts
from averager.swarm.state import NodeState
from averager.wire import pb
from averager.wire.greetings import CLOSED_PORT, DialFailure, GreetingResult, describe, is_dialable, is_reachable, leads

_ASKED_AT_ONCE = 4  # so that silent peers cost one timeout between them, and a large swarm not n² greetings


class Follow(NamedTuple):
    leader: pb.PeerInfo
    address: str
    carrier: str = ""  # the id of another follower, if the address is that one's


class Lead(NamedTuple):
    gone: set[str]  # peers that the new leader need not wait for


class Seeker:
    leadership = None

    def __init__(self, state: NodeState, contacts: Contacts, join: Sequence[str], gone: str, hint: str) -> None:
        """`gone` is a leader known to be silent or closed: its answer is used, but not waited for."""
        self._clock, self._peers, self._revocations = state.clock, state.peers, state.revocations
        self._contacts = contacts
        self._join = [*join, hint] if hint else list(join)
        self._hint = hint
        self._gone = gone
        self._since = self._clock.now
        self._has_stalled = self._clock.has_just_woken
        self.exhausted = False  # everyone has been asked, and nobody can lead
        self.reason = "looking for the swarm's leader"

    def update(self) -> Follow | Lead | None:
        me = self._peers.me
        answers = {address: self._ask(address) for address in self._join}
        failed, undecided = self._walk_line(answers)
        # Only a newcomer waits for its join addresses. After a leader's death one may well be the dead one.
        awaited = self._join if len(self._peers.roster) == 1 else [self._hint] if self._hint else []
        undecided |= any(answers[address] is None for address in awaited)

        for _, greeting in _greetings(answers):
            leader = greeting.leadership.leader
            if leader.id and leader.id != me.id:
                address = self._peers.address_of(leader)
                if not isinstance(answers.get(address), pb.Greeting):  # the roster may hold its id before a restart
                    answers[address] = self._ask(address, leader.id)
        others = [(address, g) for address, g in _greetings(answers) if g.peer.id != me.id]
        for address, greeting in others:
            if leads(greeting):
                return Follow(greeting.peer, address)
        for address, greeting in others:
            leader = greeting.leadership.leader
            is_out_of_reach = isinstance(answers.get(self._peers.address_of(leader)), DialFailure)
            is_followable = leader.id and not self._revocations.is_revoked(leader.id)
            can_carry = is_followable and may_speak_for(greeting.peer.id, me.id)
            # A tunnel waits a heartbeat: the other peer may only be late in noticing the leader's death.
            if can_carry and is_out_of_reach and self._clock.reached(self._since + self._clock.heartbeat_seconds):
                return Follow(leader, address, carrier=greeting.peer.id)
        if any(self._must_wait_for(greeting) for _, greeting in others) or undecided:
            return None
        if is_dialable(me):
            return Lead(failed | {self._gone})
        self.exhausted = True
        self.reason = "this peer is outbound-only and finds no other: a swarm needs one reachable peer"
        return None

    def exited_during_stall(self) -> pb.PeerInfo | None:
        """One of the other peers, if all were embedded in trainers, and have exited while this peer was stalled."""
        peers, latest = self._peers, self._contacts.latest
        others = [peer for peer in peers.roster.values() if is_reachable(peer) and peer.id != peers.me.id]
        if not self._has_stalled or any(peer.standalone for peer in (peers.me, *others)):
            return None
        have_exited = all(latest(peers.address_of(peer), since=self._since) == CLOSED_PORT for peer in others)
        return others[0] if others and have_exited else None

    def _walk_line(self, answers: dict[str, GreetingResult | None]) -> tuple[set[str], bool]:
        """Asks the first few peers that have not failed. Returns those that did, and whether to wait."""
        line = [peer for peer in self._peers.roster.values() if peer.address and peer.id != self._peers.me.id]
        if is_dialable(self._peers.me):  # else it also tries those that the last leader could not dial
            line = [peer for peer in line if is_dialable(peer)]
        failed: set[str] = set()
        pending: list[pb.PeerInfo] = []
        answered = 0
        for peer in sorted(line, key=lambda peer: (not is_dialable(peer), succession_order(peer))):
            if len(pending) + answered == _ASKED_AT_ONCE:
                break
            address = self._peers.address_of(peer)
            answer = self._ask(address, peer.id)
            answers[address] = answers.get(address) or answer
            if isinstance(answer, DialFailure):
                if is_reachable(peer):
                    failed.add(peer.id)
            elif answer is not None:
                answered += 1
            elif peer.id != self._gone or self._has_stalled:
                pending.append(peer)
        return failed, any(self._comes_first(peer) or (is_reachable(peer) and not answered) for peer in pending)

    def _must_wait_for(self, greeting: pb.Greeting) -> bool:
        if greeting.HasField("leadership"):
            leader = describe(greeting.leadership.leader)
            self.reason = f"this peer cannot reach the leader, {leader}, which {describe(greeting.peer)} hears"
            return True
        if is_dialable(greeting.peer) and self._comes_first(greeting.peer):
            self.reason = f"waiting for {describe(greeting.peer)} to take over as leader"
            return True
        return False

    def _comes_first(self, peer: pb.PeerInfo) -> bool:
        return succession_order(peer) < succession_order(self._peers.me) or not is_dialable(self._peers.me)

    def _ask(self, address: str, callee: str = "") -> GreetingResult | None:
        return self._contacts.ask(address, since=self._since, callee=callee)


def _greetings(answers: dict[str, GreetingResult | None]) -> list[tuple[str, pb.Greeting]]:
    return [(address, answer) for address, answer in answers.items() if isinstance(answer, pb.Greeting)]
