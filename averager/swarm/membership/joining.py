"""The join addresses: dialled for as long as the peer behind them is not in this swarm."""

from collections.abc import Sequence

from averager.swarm.membership.contacts import Cause, Contacts, Trouble
from averager.swarm.state.peers import View
from averager.wire import pb


class Joining:
    def __init__(self, view: View, contacts: Contacts, addresses: Sequence[str]) -> None:
        self._view = view
        self._contacts = contacts
        self.addresses = [address for address in addresses if address != view.me.address]
        self._peer_at: dict[str, str] = {}
        self._missing_since: dict[str, float] = {}
        self._troubles: dict[str, Trouble] = {}

    def step(self) -> None:
        view = self._view
        for address in self.addresses:
            if self._peer_at.get(address) in view.roster:
                self._missing_since.pop(address, None)
                continue
            since = self._missing_since.setdefault(address, view.now)
            slowest = view.heartbeat_seconds if len(view.roster) == 1 else view.silence_seconds
            answer = self._contacts.ask(address, since=since, slowest_seconds=slowest)
            if isinstance(answer, Trouble):
                self._complain(address, answer)
            elif answer is not None:
                self._troubles.pop(address, None)
                self._peer_at[address] = answer.peer.id
                view.dialled_at = {peer: dialled for dialled, peer in self._peer_at.items()}

    def troubles(self) -> list[str]:
        return [f"cannot join {address}: {trouble.reason}" for address, trouble in self._troubles.items()]

    def shut_out(self) -> pb.Fault.ValueType | None:
        """The fault to end calls with, if this peer is alone and waiting cannot mend any join address."""
        if len(self._view.roster) > 1 or not self._troubles:
            return None
        others = [address for address in self.addresses if self._peer_at.get(address) != self._view.me.id]
        causes = {self._troubles[address].cause if address in self._troubles else None for address in others}
        if not causes <= {Cause.SECRET, Cause.VERSION}:
            return None
        return pb.FAULT_AUTH if Cause.SECRET in causes else pb.FAULT_PEER

    def _complain(self, address: str, trouble: Trouble) -> None:
        known = self._troubles.get(address)
        if known is None or known.cause != trouble.cause:
            # A port that is not open yet is part of any start. It shows in the waiting trainer's reason.
            self._view.note(
                f"Cannot join {address}, and will keep trying: {trouble.reason}",
                warning=trouble.cause != Cause.PORT or self._view.me.standalone,
            )
        self._troubles[address] = trouble
