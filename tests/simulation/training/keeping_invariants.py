"""What must hold so that work is never lost silently. It judges by the commits and the disks, not by what peers say.

- A keeper's disk holds only steps that happened, and its head goes back only by a directive.
- While a keeper is in the leader's roster, no step is taken from another origin, or from behind its disk.
- A leader plans no step from a history that a directive which it knows has ended.
- A trainer is warned if its weights give way to some that lack its steps, or if its run goes on from an earlier step.
"""

from collections import defaultdict
from typing import NamedTuple

from averager.replica.steps import CommittedStep
from averager.store import Contents, Record
from averager.wire import pb
from averager.wire.history import ORIGIN_BYTES, history_after, rank_of
from tests.simulation.training.process import current_process

_SETBACK = "had come to step"
_REPLACEMENT = "This trainer's weights, at step {}, are replaced"


class _Descent(NamedTuple):
    parent: bytes
    origin: bytes
    era: int  # in which the step was taken


class KeepingInvariants:
    def __init__(self, invariants):
        self.saved = defaultdict(pb.History)  # the head on each server's disk
        self._invariants, self._fail = invariants, invariants.fail
        self._descents = {}  # by history id
        self._records = {}  # by the file's contents
        self._last_commits = {}  # by process and run
        self._objections = {}  # by attempt: why each keeper should not let it commit
        self._setbacks = {}  # by attempt: the further step that its leader knew of
        self._warnings = defaultdict(list)  # by process

    def on_warning(self, text):
        self._warnings[current_process()].append(text)

    def on_made_up(self, history, parent=b""):
        """For a history that no commit has made: one that is disowned, or a checkpoint from elsewhere."""
        self._descents[history.id] = _Descent(parent, history.origin, history.era)

    def on_commit(self, plan):
        start, history = plan.step.history, history_after(plan)
        origin = self._origin_of(start) or history.id[:ORIGIN_BYTES]
        self._descents[history.id] = _Descent(start.id, origin, start.era)
        self._last_commits[current_process(), plan.run] = history

    def on_plan(self, plan, keepers, directive):
        """Takes the servers in the leader's roster that keep the run, and the directive that the leader knows."""
        start = plan.step.history
        if self._has_ended(start, directive):
            self._fail(f"a step starts from step {start.step} of a history that a directive has ended")
        kept = {k: saved for k in keepers if (saved := self.saved[k]).step and not self._has_ended(saved, directive)}
        self._objections[plan.attempt] = self._objections_to(start, kept)
        last = self._last_commits.get((current_process(), plan.run), start)
        if last.era == start.era and last.samples > start.samples + 1 and (last.origin == start.origin or not kept):
            self._setbacks[plan.attempt] = last.step  # one sample less is a history that has been disowned

    def on_verdict(self, verdict, keepers):
        for keeper, objection in self._objections.get(verdict.attempt, {}).items():
            if verdict.commit and keeper in keepers:
                self._fail(objection)

    def on_step(self, plan, trainer_id, *, is_disowned):
        """A restarted trainer has its old name, and may replay a step that its former process was warned of."""
        process, further = current_process(), self._setbacks.get(plan.attempt)
        is_own = any(c.trainer == trainer_id and c.weight for c in plan.contributions)
        if further and is_own and not (is_disowned or any(_SETBACK in text for text in self._warnings[process])):
            self._fail(f"{process.machine.name} goes on unwarned, though the run had come to step {further}")

    def on_adoption(self, own, other):
        process = current_process()
        is_warned = any(text.startswith(_REPLACEMENT.format(own.step)) for text in self._warnings[process][-1:])
        if own.step and not (is_warned or self._leads_to(own, other)):
            self._fail(f"{process.machine.name} loses its step {own.step} unwarned, for step {other.step}")

    def on_disk_change(self, server, paths, directive):
        """Takes the files of its store, and the directive that it knows."""
        before = self.saved[server]
        head = self.saved[server] = Contents(self._record_at(server, path) for path in paths).head
        has_gone_back = rank_of(head) < rank_of(before) or self._origin_of(before) not in (b"", self._origin_of(head))
        if has_gone_back and not (directive and directive.era > before.era):
            self._fail(f"the disk of {server.machine.name} went from step {before.step} to step {head.step}")

    def _objections_to(self, start, kept):
        """Keepers that were apart may hold different origins. The run can then follow only one."""
        alike = {keeper: saved for keeper, saved in kept.items() if self._origin_of(saved) == self._origin_of(start)}
        if not alike:
            return dict.fromkeys(kept, f"a step is taken from step {start.step} of another origin than the kept one")
        return {
            keeper: f"a step is taken from step {start.step}, though a keeper has saved step {saved.step}"
            for keeper, saved in alike.items()
            if rank_of(saved) > rank_of(start)
        }

    def _record_at(self, server, path):
        if (data := path.read_bytes()) not in self._records:
            record = self._records[data] = Record.open(path)
            (document,), machine = record.read(), server.machine
            if record.history.id not in self._descents:
                self._fail(f"the disk of {machine.name} holds a step {record.history.step} that never happened")
            if record.parent:
                self._invariants.on_encoded_step(machine, CommittedStep.from_tree(document["step"]))
            else:
                self._invariants.on_replica(machine, record.history, bytes.fromhex(document["snapshot"]["inner"]))
        return self._records[data]

    def _origin_of(self, history):
        return self._descents[history.id].origin if history.step else b""

    def _leads_to(self, earlier, later):
        history_id = later.id
        while history_id != earlier.id and history_id in self._descents:
            history_id = self._descents[history_id].parent
        return history_id == earlier.id

    def _has_ended(self, history, directive):
        if directive is None or (history.step and self._descents[history.id].era >= directive.era):
            return False
        if self._origin_of(history) in directive.ended_origins:
            return True
        return directive.HasField("rollback_step") and history.step != directive.rollback_step
