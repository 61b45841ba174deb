"""Greetings in flight and their latest answers. At most one greeting is in flight to an address."""

import enum
import math
from dataclasses import dataclass

from averager.swarm.effects import Greet
from averager.swarm.state.peers import OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION, View
from averager.wire import pb

_SOONEST_RETRY_SECONDS = 0.05
_FORGET_SECONDS = 300.0


class Cause(enum.Enum):
    """The first thing that failed on the way to a peer."""

    NAME = enum.auto()
    PORT = enum.auto()
    SECRET = enum.auto()
    VERSION = enum.auto()
    INVITE = enum.auto()  # this side's own has expired or been revoked
    LIMIT = enum.auto()


@dataclass(frozen=True, slots=True)
class Trouble:
    cause: Cause
    reason: str
    revocations: tuple[pb.Revocation, ...] = ()  # that prove it


Answer = pb.Greeting | Trouble


@dataclass(slots=True)
class _Contact:
    answer: Answer | None = None
    asked_at: float = -math.inf  # when the greeting that brought `answer` was sent
    answered_at: float = -math.inf
    in_flight_since: float | None = None


class Contacts:
    def __init__(self, view: View) -> None:
        self._view = view
        self._contacts: dict[str, _Contact] = {}

    def greeting(self, callee: str = "") -> pb.Greeting:
        return pb.Greeting(
            version=PROTOCOL_VERSION,
            oldest_version=OLDEST_PROTOCOL_VERSION,
            peer=self._view.me,
            leadership=self._view.leadership,
            callee=callee,
            revocations=self._view.revoked.values(),
        )

    def ask(self, address: str, *, since: float, slowest_seconds: float, callee: str = "") -> Answer | None:
        """The answer to a greeting sent since a moment, once there is one.

        For as long as each step asks, the address is greeted again and again, ever less often.
        """
        view = self._view
        contact = self._contacts.setdefault(address, _Contact())
        pause = max(min((contact.asked_at - since) / 4, slowest_seconds), _SOONEST_RETRY_SECONDS)
        if contact.in_flight_since is None and view.reached(contact.answered_at + pause):
            contact.in_flight_since = view.now
            view.effects.append(Greet(address, self.greeting(callee), view.greeting_seconds))
        return self.latest(address, since=since, callee=callee)

    def latest(self, address: str, *, since: float = -math.inf, callee: str = "") -> Answer | None:
        contact = self._contacts.get(address)
        if contact is None or contact.asked_at < since:
            return None
        if callee and isinstance(contact.answer, pb.Greeting) and contact.answer.peer.id != callee:
            return Trouble(Cause.PORT, f"another peer answers at {address}")
        if isinstance(contact.answer, pb.Greeting) and self._view.is_revoked(contact.answer.peer.id):
            return Trouble(Cause.PORT, "the invite of the peer there has been revoked")
        return contact.answer

    def record(self, address: str, answer: Answer) -> None:
        now, asked_at = self._view.now, self._contacts[address].in_flight_since
        assert asked_at is not None
        self._contacts = {
            known: contact
            for known, contact in self._contacts.items()
            if contact.in_flight_since is not None or contact.answered_at > now - _FORGET_SECONDS
        }
        self._contacts[address] = _Contact(answer, asked_at, now)
