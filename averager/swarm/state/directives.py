"""The latest directives that a node knows for each run. An era only rises, and only by the authority's signature."""

from collections.abc import Callable, Iterable

from averager import limits
from averager.errors import ProtocolError
from averager.swarm.effects import SaveDirective
from averager.swarm.state.outbox import Outbox
from averager.wire import pb
from averager.wire.checks import read_directive


class Directives:
    def __init__(self, outbox: Outbox, is_genuine: Callable[[pb.SignedDirective], bool]) -> None:
        self.by_run: dict[str, pb.Directive] = {}  # resets and rollbacks
        self.learnt = 0  # how many, replaced ones included
        self._outbox, self._is_genuine = outbox, is_genuine
        self._with_controls: dict[str, pb.Directive] = {}
        self._signed: dict[tuple[str, bool], pb.SignedDirective] = {}  # by run, and whether it has controls

    def signed(self) -> Iterable[pb.SignedDirective]:
        return self._signed.values()

    def controls_of(self, run: str) -> pb.Controls:
        return self._with_controls.get(run, pb.Directive()).controls

    def learn(self, directives: Iterable[pb.SignedDirective]) -> None:
        for signed in directives:
            try:
                directive = read_directive(signed)
            except ProtocolError:
                return
            run, has_controls = directive.run, directive.HasField("controls")
            name, known = (run, has_controls), self._with_controls if has_controls else self.by_run
            # The bytes break a tie, so that all peers settle on the same one of two that were given at once.
            if run in known and (directive.era, signed.directive) <= (known[run].era, self._signed[name].directive):
                continue
            if len({run, *known}) > limits.RUNS or not self._is_genuine(signed):
                return
            known[run], self.learnt = directive, self.learnt + 1
            self._signed[name] = pb.SignedDirective(directive=signed.directive, signature=signed.signature)
            self._outbox.emit(SaveDirective(run, self._signed[name]))
