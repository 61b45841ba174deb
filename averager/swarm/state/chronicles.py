"""The chronicles that a node knows. Each peer adds the steps that it sees, so a new leader finds them whole."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from averager import limits
from averager.swarm.state.clock import Clock
from averager.swarm.state.rhythm import Rhythm
from averager.wire import pb
from averager.wire.chronicle import add_step, first_that_fit, merged, rewind
from averager.wire.history import history_after, rank_of


@dataclass(slots=True)
class KnownChronicle:
    content: pb.Chronicle
    rhythm: Rhythm
    revision: int = 0  # unique in this node

    def as_sent(self) -> pb.Chronicle:
        sent = copy.copy(self.content)
        sent.idle_seconds, sent.usual_seconds = self.rhythm.idle_seconds or 0.0, self.rhythm.usual_seconds
        return sent


class Chronicles:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._revisions = clock, itertools.count(1)
        self._known: dict[tuple[str, bytes], KnownChronicle] = {}  # by run and origin, the least recently changed first

    def of(self, run: str, history: pb.History) -> KnownChronicle | None:
        return self._known.get((run, history.origin))

    def revision_of(self, run: str, history: pb.History) -> int:
        known = self.of(run, history)
        return known.revision if known else 0

    def latest(self) -> Iterator[pb.Chronicle]:
        return first_that_fit(known.as_sent() for known in reversed(self._known.values()))

    def record(self, plan: pb.Plan) -> None:
        """For a committed attempt. A step that is no further than the chronicle has been added before."""
        if plan.HasField("step") and (history := history_after(plan)).origin:
            known = self._find_or_begin(plan.run, history)
            if rank_of(history) > rank_of(known.content.history):
                add_step(known.content, plan)
                known.rhythm.beat()
                self._revise(known)

    def rewind(self, run: str, history: pb.History) -> None:
        """The run goes on from there, after a rollback or without steps that were lost."""
        if known := self.of(run, history):
            own = known.content.history
            if history.era > own.era or rank_of(history) < rank_of(own):
                rewind(known.content, history)
                self._revise(known)

    def learn(self, chronicle: pb.Chronicle) -> None:
        known = self._find_or_begin(chronicle.run, chronicle.history)
        if (content := merged(known.content, chronicle)) != known.content:
            if content.history != known.content.history:
                known.rhythm.adopt(chronicle.idle_seconds, chronicle.usual_seconds)
            known.content = content
            self._revise(known)

    def _find_or_begin(self, run: str, history: pb.History) -> KnownChronicle:
        return self.of(run, history) or KnownChronicle(pb.Chronicle(run=run), Rhythm(self._clock))

    def _revise(self, known: KnownChronicle) -> None:
        self._known.pop(name := (known.content.run, known.content.history.origin), None)
        self._known[name], known.revision = known, next(self._revisions)
        if len(self._known) > limits.RUNS:
            del self._known[next(iter(self._known))]
