"""The latest directive that a node knows for each run. An era only rises, and only by the authority's signature."""

from collections.abc import Callable, Iterable

from averager import limits
from averager.errors import ProtocolError
from averager.swarm.effects import SaveDirective
from averager.swarm.state.outbox import Outbox
from averager.wire import pb
from averager.wire.checks import read_directive


class Directives:
    def __init__(self, outbox: Outbox, is_genuine: Callable[[pb.SignedDirective], bool]) -> None:
        self.by_run: dict[str, pb.Directive] = {}
        self.signed_by_run: dict[str, pb.SignedDirective] = {}
        self.learnt = 0  # how many, replaced ones included
        self._outbox, self._is_genuine = outbox, is_genuine

    def signed(self) -> Iterable[pb.SignedDirective]:
        return self.signed_by_run.values()

    def learn(self, directives: Iterable[pb.SignedDirective]) -> None:
        for signed in directives:
            try:
                directive = read_directive(signed)
            except ProtocolError:
                return
            run = directive.run
            # The bytes break a tie, so that all peers settle on the same one of two that were given at once.
            if run in self.by_run and (directive.era, signed.directive) <= self._order_of(run):
                continue
            if len({run, *self.by_run}) > limits.RUNS or not self._is_genuine(signed):
                return
            self.by_run[run], self.learnt = directive, self.learnt + 1
            self.signed_by_run[run] = pb.SignedDirective(directive=signed.directive, signature=signed.signature)
            self._outbox.emit(SaveDirective(run, self.signed_by_run[run]))

    def _order_of(self, run: str) -> tuple[int, bytes]:
        return self.by_run[run].era, self.signed_by_run[run].directive
