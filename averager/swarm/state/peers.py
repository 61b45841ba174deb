"""The peers that a node knows: itself, those of the last roster, and those lost lately. Also the highest term."""

from collections.abc import Iterable
from typing import NamedTuple

from averager.swarm.effects import Disconnect
from averager.swarm.state.clock import Clock
from averager.swarm.state.outbox import Outbox
from averager.wire import pb
from averager.wire.greetings import describe

_LOST_PEERS_KEPT = 32


class LostPeer(NamedTuple):
    info: pb.PeerInfo
    since: float


class KnownPeers:
    def __init__(self, me: pb.PeerInfo, clock: Clock, outbox: Outbox) -> None:
        self.me = me
        self.term = 0
        self.roster: dict[str, pb.PeerInfo] = {me.id: me}
        self.lost: dict[str, LostPeer] = {}
        self.id_by_address: dict[str, str] = {}  # of the peers that answered at the join addresses
        self._clock, self._outbox = clock, outbox

    def raise_term(self, term: int) -> None:
        self.term = max(self.term, term)

    def set_roster(self, peers: Iterable[pb.PeerInfo]) -> None:
        before, self.roster = self.roster, {peer.id: peer for peer in peers}
        me, listed = self.me, self.roster.get(self.me.id, self.me)
        if listed.unreachable_reason and not me.unreachable_reason:
            self._outbox.log(f"This peer is outbound-only: {listed.unreachable_reason}", warning=True)
        if me.address:  # the leader decides nothing else about this peer
            me.reachability, me.unreachable_reason = listed.reachability, listed.unreachable_reason
        self.roster[me.id] = me
        self.lost = {peer_id: lost for peer_id, lost in self.lost.items() if peer_id not in self.roster}
        for peer in before.values():
            if peer.id not in self.roster:
                self.lost[peer.id] = LostPeer(peer, self._clock.now)
                self._outbox.emit(Disconnect(peer.id))
        self.lost = dict(list(self.lost.items())[-_LOST_PEERS_KEPT:])

    def forget_lost(self, peer_id: str) -> None:
        del self.lost[peer_id]

    def forget_being_unreachable(self) -> None:
        if self.me.unreachable_reason:
            self.me.reachability, self.me.unreachable_reason = pb.REACHABILITY_UNCHECKED, ""

    def record_join(self, address: str, peer_id: str) -> None:
        self.id_by_address[address] = peer_id

    def address_of(self, peer: pb.PeerInfo) -> str:
        """Behind port forwarding, the address that the user typed works where the advertised one may not."""
        return next((typed for typed, found in reversed(self.id_by_address.items()) if found == peer.id), peer.address)

    def name_of(self, peer_id: str) -> str:
        info = self.lost[peer_id].info if peer_id in self.lost else self.roster.get(peer_id)
        return f"peer {peer_id}" if info is None else describe(info)
