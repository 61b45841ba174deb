"""The role of a peer without a leader: it walks down the line of succession, or its join addresses.

It follows the first peer that says it leads, or else, through a tunnel, a leader that only others can reach.
It takes the lead itself only when
- no peer before it in the line answers,
- nobody it asked still hears a leader, and
- somebody has said so, or nobody else answers at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from averager.identity import may_speak_for
from averager.swarm.membership.contacts import Answer, Contacts, Trouble
from averager.swarm.state.peers import View, describe, is_dialable, is_reachable, leads, succession_order
from averager.wire import pb

_ASKED_AT_ONCE = 4  # so that silent peers cost one timeout between them, and a large swarm not n² greetings


@dataclass(frozen=True)
class Follow:
    leader: pb.PeerInfo
    address: str
    carrier: str = ""  # the id of another follower, if the address is that one's


@dataclass(frozen=True)
class Lead:
    gone: set[str]  # peers that the new leader need not wait for


class Seeker:
    def __init__(self, view: View, contacts: Contacts, join: Sequence[str], *, gone: str = "", hint: str = "") -> None:
        """`gone` is a leader known to be silent or closed: its answer is welcome, but not waited for."""
        view.leadership = None
        self._view = view
        self._contacts = contacts
        self._join = [*join, hint] if hint else list(join)
        self._hint = hint
        self._gone = gone
        self._since = view.now
        self.exhausted = False  # everyone has been asked, and nobody can lead
        self.reason = "looking for the swarm's leader"

    def step(self) -> Follow | Lead | None:
        view = self._view
        answers = {address: self._ask(address) for address in self._join}
        failed, undecided = self._walk_line(answers)
        # Only a newcomer waits for its join addresses. After a leader's death one may well be the dead one.
        awaited = self._join if len(view.roster) == 1 else [self._hint] if self._hint else []
        undecided |= any(answers[address] is None for address in awaited)

        for _, greeting in _greetings(answers):
            leader = greeting.leadership.leader
            if leader.id and leader.id != view.me.id:
                address = view.address_of(leader)
                if not isinstance(answers.get(address), pb.Greeting):  # the line may list its earlier start
                    answers[address] = self._ask(address, leader.id)
        others = [(address, g) for address, g in _greetings(answers) if g.peer.id != view.me.id]
        for address, greeting in others:
            if leads(greeting):
                return Follow(greeting.peer, address)
        for address, greeting in others:
            leader = greeting.leadership.leader
            is_out_of_reach = isinstance(answers.get(view.address_of(leader)), Trouble)
            # Not at once: a witness may only be a moment late in seeing the leader's death.
            can_carry = leader.id and may_speak_for(greeting.peer.id, view.me.id) and not view.is_revoked(leader.id)
            if can_carry and is_out_of_reach and view.reached(self._since + view.heartbeat_seconds):
                return Follow(leader, address, carrier=greeting.peer.id)
        if any(self._holds_back(greeting) for _, greeting in others) or undecided:
            return None
        if is_dialable(view.me):
            return Lead(failed | {self._gone})
        self.exhausted = True
        self.reason = "this peer is outbound-only and finds no other: a swarm needs one reachable peer"
        return None

    def _walk_line(self, answers: dict[str, Answer | None]) -> tuple[set[str], bool]:
        """Asks the first few peers that have not failed. Returns those that did, and whether to wait."""
        view = self._view
        line = [peer for peer in view.roster.values() if peer.address and peer.id != view.me.id]
        if is_dialable(view.me):  # else it also tries those that the last leader could not dial
            line = [peer for peer in line if is_dialable(peer)]
        failed: set[str] = set()
        pending: list[pb.PeerInfo] = []
        witnesses = 0
        for peer in sorted(line, key=lambda peer: (not is_dialable(peer), succession_order(peer))):
            if len(pending) + witnesses == _ASKED_AT_ONCE:
                break
            address = view.address_of(peer)
            answer = self._ask(address, peer.id)
            answers[address] = answers.get(address) or answer
            if isinstance(answer, Trouble):
                if is_reachable(peer):
                    failed.add(peer.id)
            elif answer is not None:
                witnesses += 1
            elif peer.id != self._gone:
                pending.append(peer)
        return failed, any(self._comes_first(peer) or (is_reachable(peer) and not witnesses) for peer in pending)

    def _holds_back(self, greeting: pb.Greeting) -> bool:
        if greeting.HasField("leadership"):
            leader = describe(greeting.leadership.leader)
            self.reason = f"this peer cannot reach the leader, {leader}, which {describe(greeting.peer)} hears"
            return True
        if is_dialable(greeting.peer) and self._comes_first(greeting.peer):
            self.reason = f"waiting for {describe(greeting.peer)} to take over as leader"
            return True
        return False

    def _comes_first(self, peer: pb.PeerInfo) -> bool:
        return succession_order(peer) < succession_order(self._view.me) or not is_dialable(self._view.me)

    def _ask(self, address: str, callee: str = "") -> Answer | None:
        slowest = self._view.heartbeat_seconds
        return self._contacts.ask(address, since=self._since, slowest_seconds=slowest, callee=callee)


def _greetings(answers: dict[str, Answer | None]) -> list[tuple[str, pb.Greeting]]:
    return [(address, answer) for address, answer in answers.items() if isinstance(answer, pb.Greeting)]
