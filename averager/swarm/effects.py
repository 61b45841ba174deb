"""The work that a node hands to whoever runs it."""

from typing import NamedTuple

from averager.wire import pb

# Names one control stream. Whoever runs the node numbers those that it accepts from 1 up. Dialled ones are negative.
StreamId = int


class Greet(NamedTuple):
    """Send a greeting, and answer with exactly one `Node.on_answer`."""

    address: str
    greeting: pb.Greeting
    timeout_seconds: float


class Dial(NamedTuple):
    """Open a control stream to a leader."""

    stream: StreamId
    address: str
    peer: str  # the id of the peer that must answer there


class Send(NamedTuple):
    stream: StreamId
    message: pb.Notice | pb.Order


class HangUp(NamedTuple):
    """Close a control stream, after what was sent on it."""

    stream: StreamId


class StartExchange(NamedTuple):
    """Move an attempt's chunks, and report to `Member.on_progress`."""

    plan: pb.Plan


class HandOver(NamedTuple):
    """Give the trainers a staged mean before its verdict. It is of a phase that counts nothing."""

    plan: pb.Plan


class EndExchange(NamedTuple):
    """Stop an attempt. On commit its staged mean goes to the trainers that still wait for it."""

    plan: pb.Plan
    commit: bool


class Refuse(NamedTuple):
    """End a trainer's call with an error."""

    refusal: pb.Refusal


class Disconnect(NamedTuple):
    """Close the connections to a peer that has left the roster."""

    peer: str


class ServeState(NamedTuple):
    """Pass a request to a donor on this peer, and send its answer to the leader."""

    request: pb.StateRequest


class Revoke(NamedTuple):
    """End the calls of an invite that is newly known to be revoked, and store the revocation."""

    revocation: pb.Revocation


class SaveDirective(NamedTuple):
    """Store a directive that is newly known."""

    run: str
    signed: pb.SignedDirective


class Log(NamedTuple):
    text: str
    warning: bool = False


_Connecting = Greet | Dial | Send | HangUp | Disconnect
_Averaging = StartExchange | HandOver | EndExchange | Refuse
Effect = _Connecting | _Averaging | ServeState | Revoke | SaveDirective | Log
