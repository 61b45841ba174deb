"""The work that a node hands to whoever runs it."""

from dataclasses import dataclass

from averager.wire import pb

# One control stream. Whoever runs the node numbers those that it accepts from 1 up; those dialled are negative.
Link = int


@dataclass(frozen=True, slots=True)
class Greet:
    """Answer with exactly one `Node.on_answer`."""

    address: str
    greeting: pb.Greeting
    timeout_seconds: float


@dataclass(frozen=True, slots=True)
class Dial:
    """Open a control stream to a leader."""

    link: Link
    address: str
    peer: str  # that must answer there


@dataclass(frozen=True, slots=True)
class Send:
    link: Link
    message: pb.Notice | pb.Order


@dataclass(frozen=True, slots=True)
class HangUp:
    """Close a control stream, after what was sent on it."""

    link: Link


@dataclass(frozen=True, slots=True)
class StartExchange:
    """Move an attempt's chunks, and tell the member when it is staged or has failed."""

    plan: pb.Plan


@dataclass(frozen=True, slots=True)
class EndExchange:
    """Stop an attempt. On commit its staged mean goes to the trainers that still wait for it."""

    plan: pb.Plan
    commit: bool


@dataclass(frozen=True, slots=True)
class Refuse:
    """End a trainer's call with an error."""

    refusal: pb.Refusal


@dataclass(frozen=True, slots=True)
class WriteOff:
    """A peer has left the roster: connections to it can go."""

    peer: str


@dataclass(frozen=True, slots=True)
class PassWish:
    """Ask a trainer of this peer for what another lacks, and send that to the leader."""

    wish: pb.StateRequest


@dataclass(frozen=True, slots=True)
class Revoke:
    """An invite has just become known to be revoked: end its calls, and remember it."""

    revocation: pb.Revocation


@dataclass(frozen=True, slots=True)
class Note:
    """Something for the log."""

    text: str
    warning: bool = False


Effect = Greet | Dial | Send | HangUp | StartExchange | EndExchange | Refuse | WriteOff | PassWish | Revoke | Note
