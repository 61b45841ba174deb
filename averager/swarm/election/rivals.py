"""How a leader finds other leaders, which a partition or a staggered start can leave.

A leader yields only to a rival that has answered its own call, never on another peer's word.
"""

import copy
from dataclasses import dataclass

from averager.swarm.election.succession import must_yield
from averager.swarm.membership.contacts import Contacts
from averager.swarm.state import Clock, KnownPeers
from averager.wire import pb
from averager.wire.greetings import DialFailure, leads

_SLOWEST_REDIAL_SECONDS = 30.0
_MOST_RIVALS = 64
_GIVE_UP_SECONDS = 7 * 24 * 3600.0


@dataclass(slots=True)
class _Rival:
    address: str
    since: float
    seen_at: float


class Rivals:
    def __init__(self, clock: Clock, peers: KnownPeers, contacts: Contacts) -> None:
        self._clock, self._peers, self._contacts = clock, peers, contacts
        self._rivals: dict[str, _Rival] = {}

    def sighted(self, leader: pb.PeerInfo) -> None:
        now, has_room = self._clock.now, leader.id in self._rivals or len(self._rivals) < _MOST_RIVALS
        if leader.id != self._peers.me.id and leader.address and has_room:
            self._rivals.setdefault(leader.id, _Rival(leader.address, now, now)).seen_at = now

    def cannot_dial(self, peer: str) -> bool:
        rival = self._rivals.get(peer)
        return isinstance(rival and self._contacts.latest(rival.address, since=rival.since, callee=peer), DialFailure)

    def find_superior(self, own: pb.Leadership) -> pb.Leadership | None:
        """A leader that this one should yield to, with the address that it answered on."""
        self._redial_lost()
        for peer, rival in list(self._rivals.items()):
            answer = self._contacts.ask(rival.address, since=rival.since, callee=peer)
            still_leads = not isinstance(answer, pb.Greeting) or leads(answer)
            if not still_leads or self._clock.now > rival.seen_at + 2 * self._clock.silence_seconds:
                del self._rivals[peer]
            elif isinstance(answer, pb.Greeting) and must_yield(own, answer):
                superior = copy.copy(answer.leadership)
                superior.leader.address = rival.address
                return superior
        return None

    def _redial_lost(self) -> None:
        """The node passes any answer that names another leader to `sighted`."""
        clock, peers = self._clock, self._peers
        for peer_id, lost in list(peers.lost.items()):
            if not lost.info.address or not clock.reached(lost.since + clock.heartbeat_seconds):
                continue
            # A server keeps its address across restarts. Any other port may pass to a stranger.
            address, callee = peers.address_of(lost.info), "" if lost.info.standalone else peer_id
            self._contacts.ask(address, since=lost.since, slowest_seconds=_SLOWEST_REDIAL_SECONDS, callee=callee)
            answer = self._contacts.latest(address, since=lost.since)
            replaced = isinstance(answer, pb.Greeting) and answer.peer.id != peer_id
            if replaced or clock.now > lost.since + _GIVE_UP_SECONDS:
                peers.forget_lost(peer_id)
