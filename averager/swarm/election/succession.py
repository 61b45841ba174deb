"""The rules for who leads: the order of succession, which of two leaders yields, and when one hands over.

All releases must compute `succession_order` and `_rank` alike, or two peers could each take the lead or each yield.
So a new preference is a handover, which follows once a leader stands.
"""

from collections.abc import Iterable

from averager import limits
from averager.identity import invite_of
from averager.swarm.membership.roster import PeerEntry
from averager.swarm.state import Clock
from averager.wire import pb
from averager.wire.greetings import is_loopback, is_reachable

_HANDOVER_SECONDS = 5.0


def succession_order(peer: pb.PeerInfo) -> tuple[bool, bool, bool, str]:
    """Depends on the peer alone, so peers with different rosters still agree on who comes first."""
    return not is_reachable(peer), bool(invite_of(peer.id)), not peer.standalone, peer.id


def must_yield(own: pb.Leadership, rival: pb.Greeting) -> bool:
    if own.has_followers and invite_of(rival.peer.id) and not invite_of(own.leader.id):
        return False  # a volunteer's claims cannot be checked
    return rival.cannot_dial_you or _rank(rival.leadership) > _rank(own)


def holder_to_hand_over_to(me: pb.PeerInfo, followers: Iterable[PeerEntry], clock: Clock) -> pb.PeerInfo | None:
    """A volunteer that leads hands over to a reachable holder of the secret, once that has stayed for a while."""
    for follower in followers if invite_of(me.id) else ():
        is_able = follower.dialled_back and not (invite_of(follower.info.id) or follower.report.leaving)
        if is_able and clock.reached(follower.joined_at + _HANDOVER_SECONDS):
            return follower.info
    return None


def should_replace(me: pb.PeerInfo, leader: pb.PeerInfo) -> bool:
    """Among standalone holders of the secret the newer one leads, unless only its own machine can dial it."""
    are_alike = all(peer.standalone and peer.address and not invite_of(peer.id) for peer in (me, leader))
    is_newer = len(me.features) > len(leader.features)
    return are_alike and is_newer and (is_loopback(leader.address) or not is_loopback(me.address))


def bid_against(current: pb.Leadership, me: pb.PeerInfo) -> pb.Leadership:
    """A follower's answer to a leader that it should replace. A leader of any release yields to it, as to a rival."""
    return pb.Leadership(leader=me, term=limits.after(current.term), has_followers=True)


def _rank(leadership: pb.Leadership) -> tuple[bool, bool, bool, int, str]:
    """Having followers comes first, so a peer that was cut off alone never takes over a working swarm."""
    leader = leadership.leader
    return leadership.has_followers, not invite_of(leader.id), leader.standalone, leadership.term, leader.id
