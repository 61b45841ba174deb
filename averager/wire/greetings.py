"""Greetings, the ways in which one fails, and what the `PeerInfo` in one says of a peer."""

import enum
import functools
from dataclasses import dataclass

from averager import limits
from averager.config.address import parse_address
from averager.text import quoted
from averager.wire import pb

PROTOCOL_VERSION = 1
OLDEST_PROTOCOL_VERSION = 1
HEARTBEATS_PER_SILENCE = 5


class Cause(enum.Enum):
    """The first thing that failed on the way to a peer."""

    NAME = enum.auto()
    PORT = enum.auto()
    SECRET = enum.auto()
    VERSION = enum.auto()
    INVITE = enum.auto()  # this side's own has expired or been revoked
    REFUSED = enum.auto()  # past a limit, or after a crash


@dataclass(frozen=True, slots=True)
class DialFailure:
    cause: Cause
    reason: str
    revocations: tuple[pb.Revocation, ...] = ()  # the proof, where the cause is a revoked invite


CLOSED_PORT = DialFailure(Cause.PORT, "nothing listens on that port")  # the machine is up, and the peer is not

GreetingResult = pb.Greeting | DialFailure


def bare_greeting(callee: str = "") -> pb.Greeting:
    return pb.Greeting(version=PROTOCOL_VERSION, oldest_version=OLDEST_PROTOCOL_VERSION, callee=callee)


def version_mismatch(greeting: pb.Greeting) -> DialFailure | None:
    if greeting.version >= OLDEST_PROTOCOL_VERSION and greeting.oldest_version <= PROTOCOL_VERSION:
        return None
    return DialFailure(
        Cause.VERSION,
        f"it speaks protocol versions {greeting.oldest_version} to {greeting.version}, and this side "
        f"{OLDEST_PROTOCOL_VERSION} to {PROTOCOL_VERSION}. Upgrade the older one",
    )


def is_dialable(peer: pb.PeerInfo) -> bool:
    return peer.reachability != pb.REACHABILITY_OUTBOUND_ONLY


def is_reachable(peer: pb.PeerInfo) -> bool:
    """It has answered a call before, so an unanswered one suggests that it is dead."""
    return peer.reachability == pb.REACHABILITY_REACHABLE


def leads(greeting: pb.Greeting) -> bool:
    return greeting.HasField("leadership") and greeting.leadership.leader.id == greeting.peer.id


def describe(peer: pb.PeerInfo) -> str:
    return f"peer {quoted(peer.name)} at {peer.address}" if peer.address else f"peer {quoted(peer.name)}"


def revoked_reason(invite: str) -> str:
    return f"the invite for {quoted(invite)} has been revoked. A new one needs another name"


@functools.lru_cache(maxsize=2 * limits.PEERS)
def is_loopback(address: str) -> bool:
    return parse_address(address).is_loopback
