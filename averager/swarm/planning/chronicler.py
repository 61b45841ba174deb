"""Keeps the peers that hold a run's head in line with the leader's chronicle.

One that takes part in a step adds it by itself, so only a peer that has missed something is sent the whole.
"""

from collections.abc import Iterable

from averager.swarm.membership.roster import PeerEntry
from averager.swarm.membership.runs import Holder, Run
from averager.swarm.state import Chronicles
from averager.wire import pb
from averager.wire.features import CHRONICLE
from averager.wire.history import history_after


class Chronicler:
    def __init__(self, chronicles: Chronicles) -> None:
        self._chronicles = chronicles

    def share(self, run: Run) -> None:
        if (known := self._chronicles.of(run.name, run.head)) is None:
            return
        if run.head.era > known.content.history.era:
            self._chronicles.rewind(run.name, run.head)
        for host in (holder.host for holder in list[Holder]([*run.entries, *run.keepers]) if holder.at_head):
            is_able = host.stream is not None and CHRONICLE in host.info.features
            if is_able and host.revisions.get(run.name) != known.revision:
                host.revisions[run.name] = known.revision
                host.send(pb.Order(chronicle=known.as_sent()))

    def planned(self, plan: pb.Plan) -> None:
        if plan.HasField("step"):
            self._chronicles.rewind(plan.run, plan.step.history)

    def committed(self, plan: pb.Plan, witnesses: Iterable[PeerEntry]) -> None:
        """A witness that was in line before this step is in line after it."""
        if plan.HasField("step"):
            before = self._chronicles.revision_of(plan.run, history := history_after(plan))
            self._chronicles.record(plan)
            for peer in witnesses:
                if not before or peer.revisions.get(plan.run) == before:
                    peer.revisions[plan.run] = self._chronicles.revision_of(plan.run, history)
