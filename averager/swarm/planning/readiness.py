"""Who is where with respect to a sequence's next round."""

from dataclasses import dataclass, field

from averager import limits
from averager.swarm.links.penalties import Penalties
from averager.swarm.membership.runs import Entry, Run
from averager.swarm.planning.attendance import Attendance
from averager.swarm.planning.mismatch import Signature, signature
from averager.swarm.state.peers import View
from averager.text import list_names, suggest
from averager.wire import pb


@dataclass(slots=True)
class KeyRecord:
    """What the leader remembers of one run's key. A new leader can do without it."""

    last_round: int = 0
    signature: Signature | None = None  # of the last round planned
    last_size: int = 0  # how many trainers that round had
    attendance: Attendance = field(default_factory=Attendance)
    quorum_at: float | None = None
    mismatch_at: float | None = None
    explain_at: float | None = None
    explained: dict[tuple[str, int], str] = field(default_factory=dict)  # by trainer and serial
    awaited: list[str] = field(default_factory=list)  # the trainers that the last review left it waiting for
    reviewed_at: float = 0.0

    def restart_clocks(self) -> None:
        self.quorum_at = self.mismatch_at = self.explain_at = None
        self.explained, self.awaited = {}, []


class Roll:
    def __init__(self, view: View, penalties: Penalties, run: Run, key: str, sequence: KeyRecord) -> None:
        self._view, self._penalties = view, penalties
        self._run, self._key, self._sequence = run, key, sequence
        self._min_trainers = run.min_trainers
        for entry in self.in_state(pb.OFFER_STATE_READY):
            view.ledger.drop_impossible(entry.offers[key])
        counted = (view.ledger.last_round(entry.id, key) for entry in run.entries)
        sequence.last_round = max(sequence.last_round, *counted)
        self.round = limits.after(sequence.last_round)
        self.is_step = any(key in entry.offers and entry.offers[key].HasField("step") for entry in run.entries)
        self.awaited_call = "step" if self.is_step else "average"
        self.benched = self._find_benched()

    def in_state(self, *states: pb.OfferState.ValueType) -> list[Entry]:
        key = self._key
        return [entry for entry in self._run.entries if key in entry.offers and entry.offers[key].state in states]

    def missing(self) -> list[Entry]:
        attendance, key, entries = self._sequence.attendance, self._key, self._run.entries
        able = [e for e in entries if key not in e.offers and not e.trainer.paused and e.id not in self.benched]
        lineages = {e.trainer.training.lineage for e in entries if key in e.offers and e.offers[key].HasField("step")}
        if self.round > 1 and lineages:
            # A run under way does not pause for a download. An optimizer is back once it has caught up.
            able = [entry for entry in able if entry.at_head or entry.trainer.training.returning]
            for entry in able:  # one that was refused is at the head too, but of a lineage of its own
                if attendance.is_away(entry.id) and entry.trainer.training.lineage in lineages:
                    attendance.attended(entry.id, self.round - 1)
        return [entry for entry in able if attendance.expects(entry.id, self.round)]

    def waits_elsewhere(self, entry: Entry) -> bool:
        return any(key != self._key and offer.state == pb.OFFER_STATE_READY for key, offer in entry.offers.items())

    def veterans_to_hear(self, ready: list[Entry]) -> list[Entry]:
        """Newcomers with another model must not take a run over while its trainers are busy."""
        if not ready or self._sequence.signature in (None, signature(ready[0].offers[self._key])):
            return []
        veterans = [entry for entry in self._run.entries if self._view.ledger.last_round(entry.id, self._key)]
        return [] if any(entry in veterans for entry in ready) else veterans

    def too_few(self, ready: list[Entry], all_runs: list[str]) -> str:
        run = self._run
        if len(run.entries) < self._min_trainers:
            reason = (
                f"run {run.name!r} needs {self._min_trainers} trainers for a round and has only "
                f"{names_of(run.entries)}, in a swarm of {len(self._view.roster)} peer(s)"
            )
            if others := [name for name in all_runs if name != run.name]:
                reason += f". Its other runs: {list_names(others)}.{suggest(run.name, others)}".rstrip(".")
            return reason
        idle = [self._describe_idle(entry) for entry in run.entries if entry not in ready]
        return f"{len(ready)} of the {self._min_trainers} trainers needed are ready: {'; '.join(idle[:5])}"

    def _describe_idle(self, entry: Entry) -> str:
        if entry.id in self.benched:
            return self.benched[entry.id]
        if entry.trainer.paused:
            return f"{entry.name!r} is paused"
        if self._key in entry.offers:
            return f"{entry.name!r} had no usable tensors for this round"
        if entry.offers:
            return f"{entry.name!r} is waiting on key {list_names(entry.offers)}, not {self._key!r}"
        if self.is_step and entry.trainer.HasField("training") and not entry.at_head:
            return f"{entry.name!r} is catching up"
        return f"{entry.name!r} has not called {self.awaited_call}"

    def _find_benched(self) -> dict[str, str]:
        """Why trainers sit out, by id. Those with poor links do not, if the run cannot do without them."""
        entries, why_benched = self._run.entries, self._penalties.why_benched
        benched = {entry.id: why for entry in entries if (why := why_benched(entry.host.info.id))}
        rest = [entry for entry in entries if entry.id not in benched and self._is_at_hand(entry)] if benched else []
        if not benched or len(rest) >= self._min_trainers:
            return benched
        return {e.id: benched[e.id] for e in entries if self._penalties.is_strictly_benched(e.host.info.id)}

    def _is_at_hand(self, entry: Entry) -> bool:
        is_away = not entry.at_head if self.is_step else self._sequence.attendance.is_away(entry.id)
        return self._key in entry.offers or not (entry.trainer.paused or is_away)


def names_of(entries: list[Entry]) -> str:
    return list_names(entry.name for entry in entries)
