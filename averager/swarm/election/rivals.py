"""How a leader finds the other leaders that a partition or a staggered start left, and who yields."""

from dataclasses import dataclass

from averager.identity import invite_of
from averager.swarm.membership.contacts import Contacts, Trouble
from averager.swarm.state.peers import View, leads
from averager.wire import pb

_SLOWEST_REDIAL_SECONDS = 30.0
_MOST_RIVALS = 64
_GIVE_UP_SECONDS = 7 * 24 * 3600.0


@dataclass(slots=True)
class _Rival:
    address: str
    since: float
    seen_at: float


class Rivals:
    def __init__(self, view: View, contacts: Contacts) -> None:
        self._view = view
        self._contacts = contacts
        self._rivals: dict[str, _Rival] = {}

    def sighted(self, leader: pb.PeerInfo) -> None:
        now = self._view.now
        if (
            leader.id != self._view.me.id
            and leader.address
            and (leader.id in self._rivals or len(self._rivals) < _MOST_RIVALS)
        ):
            self._rivals.setdefault(leader.id, _Rival(leader.address, now, now)).seen_at = now

    def cannot_dial(self, peer: str) -> bool:
        rival = self._rivals.get(peer)
        return rival is not None and isinstance(
            self._contacts.latest(rival.address, since=rival.since, callee=peer), Trouble
        )

    def find_superior(self) -> pb.Leadership | None:
        """A leader that this one should yield to, at the address that it answered on."""
        view = self._view
        self._redial_lost()
        for peer, rival in list(self._rivals.items()):
            answer = self._contacts.ask(
                rival.address, since=rival.since, slowest_seconds=view.heartbeat_seconds, callee=peer
            )
            still_leads = not isinstance(answer, pb.Greeting) or leads(answer)
            if not still_leads or view.now > rival.seen_at + 2 * view.silence_seconds:
                del self._rivals[peer]
            elif isinstance(answer, pb.Greeting) and self._yields_to(answer):
                superior = pb.Leadership()
                superior.CopyFrom(answer.leadership)
                superior.leader.address = rival.address
                return superior
        return None

    def _yields_to(self, greeting: pb.Greeting) -> bool:
        own = self._view.leadership
        if own and own.has_followers and invite_of(greeting.peer.id) and not invite_of(own.leader.id):
            return False  # whatever the volunteer claims
        return greeting.cannot_dial_you or (own is not None and _rank(greeting.leadership) > _rank(own))

    def _redial_lost(self) -> None:
        """Any answer that names another leader comes back through `sighted`."""
        view = self._view
        for peer_id, lost in list(view.lost.items()):
            if not lost.info.address or not view.reached(lost.since + view.heartbeat_seconds):
                continue
            # A server keeps its address across restarts. Any other port may pass to a stranger.
            callee = "" if lost.info.standalone else peer_id
            address = view.address_of(lost.info)
            self._contacts.ask(address, since=lost.since, slowest_seconds=_SLOWEST_REDIAL_SECONDS, callee=callee)
            answer = self._contacts.latest(address, since=lost.since)
            replaced = isinstance(answer, pb.Greeting) and answer.peer.id != peer_id
            if replaced or view.now > lost.since + _GIVE_UP_SECONDS:
                del view.lost[peer_id]


def _rank(leadership: pb.Leadership) -> tuple[bool, bool, bool, int, str]:
    """Followers come first, so a peer that was cut off alone never upsets a working swarm."""
    leader = leadership.leader
    return leadership.has_followers, not invite_of(leader.id), leader.standalone, leadership.term, leader.id
