"""What a peer knows whatever its role, and its sense of time."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from averager import limits
from averager.identity import fold, invite_of
from averager.swarm.effects import Effect, Note, Revoke, WriteOff
from averager.swarm.state.ledger import Ledger
from averager.wire import pb

PROTOCOL_VERSION = 1
OLDEST_PROTOCOL_VERSION = 1
HEARTBEATS_PER_SILENCE = 5
_LOST_PEERS_KEPT = 32
_FAILURES_KEPT = 20


@dataclass(frozen=True, slots=True)
class LostPeer:
    info: pb.PeerInfo
    since: float


class View:
    def __init__(self, me: pb.PeerInfo, silence_seconds: float, is_genuine: Callable[[pb.Revocation], bool]) -> None:
        self.me = me
        self.silence_seconds = silence_seconds  # replaced by the leader's
        self.trusted_silence_seconds = silence_seconds  # the same, but never by a volunteer's
        self.now = 0.0  # seconds spent awake: a stall of this peer's own never counts against another
        self.wake_at = math.inf
        self.term = 0
        self.leadership: pb.Leadership | None = None  # only while the leader is heard
        self.roster: dict[str, pb.PeerInfo] = {me.id: me}
        self.lost: dict[str, LostPeer] = {}
        self.dialled_at: dict[str, str] = {}  # join addresses that worked, by the id that answered
        self.ledger = Ledger()
        self.failures: deque[tuple[float, str]] = deque(maxlen=_FAILURES_KEPT)  # for status
        self.revoked: dict[str, pb.Revocation] = {}  # by name
        self.effects: list[Effect] = []
        self._is_genuine = is_genuine

    @property
    def heartbeat_seconds(self) -> float:
        return self.silence_seconds / HEARTBEATS_PER_SILENCE

    @property
    def greeting_seconds(self) -> float:
        return self.silence_seconds / 2

    def reached(self, moment: float) -> bool:
        """Whether a moment has come. If not, the node asks to be woken then: this is its only timer."""
        if self.now >= moment:
            return True
        self.wake_at = min(self.wake_at, moment)
        return False

    def note(self, text: str, *, warning: bool = False) -> None:
        self.effects.append(Note(text, warning))

    def note_failure(self, text: str) -> None:
        self.failures.append((self.now, text))
        self.note(text, warning=True)

    def learn(self, revocations: Iterable[pb.Revocation]) -> None:
        for revocation in revocations:
            if revocation.name not in self.revoked:
                if len(self.revoked) >= limits.REVOCATIONS or not self._is_genuine(revocation):
                    return
                self.revoked[revocation.name] = pb.Revocation(name=revocation.name, signature=revocation.signature)
                self.effects.append(Revoke(self.revoked[revocation.name]))

    def is_revoked(self, member_id: str) -> bool:
        return bool(self.revoked) and fold(invite_of(member_id)) in self.revoked

    def address_of(self, peer: pb.PeerInfo) -> str:
        """Behind port forwarding, the address that the user typed works where the advertised one may not."""
        return self.dialled_at.get(peer.id, peer.address)

    def name_of(self, peer_id: str) -> str:
        lost = self.lost.get(peer_id)
        info = self.roster.get(peer_id, lost.info if lost else None)
        return f"peer {peer_id}" if info is None else describe(info)

    def set_roster(self, peers: Iterable[pb.PeerInfo]) -> None:
        before, self.roster = self.roster, {peer.id: peer for peer in peers}
        me, told = self.me, self.roster.get(self.me.id, self.me)
        if told.unreachable_reason and not me.unreachable_reason:
            self.note(f"This peer is outbound-only: {told.unreachable_reason}", warning=True)
        if me.address:  # nothing else about this peer is the leader's to say
            me.reachability, me.unreachable_reason = told.reachability, told.unreachable_reason
        self.roster[me.id] = me
        self.lost = {peer_id: lost for peer_id, lost in self.lost.items() if peer_id not in self.roster}
        for peer in before.values():
            if peer.id not in self.roster:
                self.lost[peer.id] = LostPeer(peer, self.now)
                self.effects.append(WriteOff(peer.id))
        while len(self.lost) > _LOST_PEERS_KEPT:
            del self.lost[next(iter(self.lost))]


def is_dialable(peer: pb.PeerInfo) -> bool:
    return peer.reachability != pb.REACHABILITY_OUTBOUND_ONLY


def is_reachable(peer: pb.PeerInfo) -> bool:
    """Only of such a peer does an unanswered call prove anything."""
    return peer.reachability == pb.REACHABILITY_REACHABLE


def succession_order(peer: pb.PeerInfo) -> tuple[bool, bool, bool, str]:
    """Depends on the peer alone, so peers with different rosters still agree on who comes first."""
    return not is_reachable(peer), bool(invite_of(peer.id)), not peer.standalone, peer.id


def leads(greeting: pb.Greeting) -> bool:
    return greeting.HasField("leadership") and greeting.leadership.leader.id == greeting.peer.id


def describe(peer: pb.PeerInfo) -> str:
    return f"peer {peer.name!r} at {peer.address}" if peer.address else f"peer {peer.name!r}"


def revoked_reason(invite: str) -> str:
    return f"the invite for {invite!r} has been revoked. A new one needs another name"
