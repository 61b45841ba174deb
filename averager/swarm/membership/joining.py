"""The join addresses. Each is greeted for as long as the peer behind it is not in this swarm."""

from collections.abc import Sequence

from averager.swarm.membership.contacts import Contacts
from averager.swarm.state import NodeState
from averager.wire import pb
from averager.wire.greetings import Cause, DialFailure


class Joining:
    def __init__(self, state: NodeState, contacts: Contacts, addresses: Sequence[str]) -> None:
        self.addresses = [address for address in addresses if address != state.peers.me.address]
        self._clock, self._outbox, self._peers, self._contacts = state.clock, state.outbox, state.peers, contacts
        self._missing_since: dict[str, float] = {}
        self._failures: dict[str, DialFailure] = {}
        self._has_met_others = False

    def update(self) -> None:
        clock, peers = self._clock, self._peers
        self._has_met_others |= len(peers.roster) > 1
        for address in self.addresses:
            if peers.id_by_address.get(address) in peers.roster:
                self._missing_since.pop(address, None)
                continue
            since = self._missing_since.setdefault(address, clock.now)
            slowest = clock.heartbeat_seconds if len(peers.roster) == 1 else clock.silence_seconds
            answer = self._contacts.ask(address, since=since, slowest_seconds=slowest)
            if isinstance(answer, DialFailure):
                self._record_failure(address, answer)
            elif answer is not None:
                self._failures.pop(address, None)
                peers.record_join(address, answer.peer.id)

    @property
    def is_pending(self) -> bool:
        """Whether this peer is alone only because it has yet to reach its swarm."""
        return len(self._peers.roster) == 1 and bool(self._missing_since) and not self._has_met_others

    def troubles(self) -> list[str]:
        return [f"cannot join {address}: {failure.reason}" for address, failure in self._failures.items()]

    def permanent_fault(self) -> pb.Fault.ValueType | None:
        """The fault to end calls with, if this peer is alone and every join address fails in a way that lasts."""
        if len(self._peers.roster) > 1 or not self._failures:
            return None
        others = [address for address in self.addresses if self._peers.id_by_address.get(address) != self._peers.me.id]
        causes = {self._failures[address].cause if address in self._failures else None for address in others}
        if not causes <= {Cause.SECRET, Cause.VERSION}:
            return None
        return pb.FAULT_AUTH if Cause.SECRET in causes else pb.FAULT_PEER

    def _record_failure(self, address: str, failure: DialFailure) -> None:
        known, self._failures[address] = self._failures.get(address), failure
        if known is None or known.cause != failure.cause:
            # A closed port is normal while a swarm starts, and a waiting trainer is told of it anyway.
            is_notable = failure.cause != Cause.PORT or self._peers.me.standalone
            self._outbox.log(f"Cannot join {address}, and will keep trying: {failure.reason}", warning=is_notable)
