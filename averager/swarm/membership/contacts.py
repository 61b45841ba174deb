"""Greetings in flight and their latest answers. At most one greeting is in flight to an address."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from averager.swarm.effects import Greet
from averager.swarm.state import NodeState
from averager.wire import pb
from averager.wire.greetings import Cause, DialFailure, GreetingResult

_SOONEST_RETRY_SECONDS = 0.05
_FORGET_SECONDS = 300.0


@dataclass(slots=True)
class _Contact:
    answer: GreetingResult | None = None
    asked_at: float = -math.inf  # when the greeting that brought `answer` was sent
    answered_at: float = -math.inf
    in_flight_since: float | None = None


class Contacts:
    def __init__(self, state: NodeState, greeting_for: Callable[[str], pb.Greeting]) -> None:
        self._clock, self._outbox, self._revocations = state.clock, state.outbox, state.revocations
        self._greeting_for = greeting_for
        self._contacts: dict[str, _Contact] = {}

    @property
    def timeout_seconds(self) -> float:
        return self._clock.silence_seconds / 2

    def ask(self, address: str, *, since: float, slowest_seconds: float = 0, callee: str = "") -> GreetingResult | None:
        """The answer to a greeting sent since a moment, once there is one.

        While each update asks, the address is greeted again at growing intervals: up to a heartbeat, by default.
        """
        clock, contact = self._clock, self._contacts.setdefault(address, _Contact())
        pause = min((contact.asked_at - since) / 4, slowest_seconds or clock.heartbeat_seconds)
        if contact.in_flight_since is None and clock.reached(contact.answered_at + max(pause, _SOONEST_RETRY_SECONDS)):
            contact.in_flight_since = clock.now
            self._outbox.emit(Greet(address, self._greeting_for(callee), self.timeout_seconds))
        return self.latest(address, since=since, callee=callee)

    def latest(self, address: str, *, since: float = -math.inf, callee: str = "") -> GreetingResult | None:
        contact = self._contacts.get(address)
        if contact is None or contact.asked_at < since:
            return None
        if callee and isinstance(contact.answer, pb.Greeting) and contact.answer.peer.id != callee:
            return DialFailure(Cause.PORT, f"another peer answers at {address}")
        if isinstance(contact.answer, pb.Greeting) and self._revocations.is_revoked(contact.answer.peer.id):
            return DialFailure(Cause.PORT, "the invite of the peer there has been revoked")
        return contact.answer

    def record(self, address: str, answer: GreetingResult) -> None:
        now, asked_at = self._clock.now, self._contacts[address].in_flight_since
        assert asked_at is not None
        self._contacts = {
            known: contact
            for known, contact in self._contacts.items()
            if contact.in_flight_since is not None or contact.answered_at > now - _FORGET_SECONDS
        }
        self._contacts[address] = _Contact(answer, asked_at, now)
