"""The revoked invites that a node knows of. The set only grows, and holds only what the authority has signed."""

from collections.abc import Callable, Iterable

from averager import limits
from averager.identity import fold, invite_of
from averager.swarm.effects import Revoke
from averager.swarm.state.outbox import Outbox
from averager.wire import pb


class Revocations:
    def __init__(self, outbox: Outbox, is_genuine: Callable[[pb.Revocation], bool]) -> None:
        self.by_name: dict[str, pb.Revocation] = {}
        self._outbox, self._is_genuine = outbox, is_genuine

    def learn(self, revocations: Iterable[pb.Revocation]) -> None:
        for revocation in revocations:
            if revocation.name not in self.by_name:
                if len(self.by_name) >= limits.REVOCATIONS or not self._is_genuine(revocation):
                    return
                self.by_name[revocation.name] = pb.Revocation(name=revocation.name, signature=revocation.signature)
                self._outbox.emit(Revoke(self.by_name[revocation.name]))

    def is_revoked(self, member_id: str) -> bool:
        return bool(self.by_name) and fold(invite_of(member_id)) in self.by_name
