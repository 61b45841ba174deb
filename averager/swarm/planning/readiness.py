"""Where each of a run's trainers stands towards the next round of one key."""

from collections.abc import Iterable

from averager.swarm.links.penalties import Penalties
from averager.swarm.membership.runs import Run, TrainerEntry
from averager.swarm.planning.attendance import Attendance
from averager.text import list_names, quoted, suggest
from averager.wire import pb


class Readiness:
    def __init__(self, run: Run, key: str, round_number: int, attendance: Attendance, penalties: Penalties) -> None:
        self.run, self.round, self.min_trainers = run, round_number, run.min_trainers
        self.offers = {entry: entry.offers[key] for entry in run.entries if key in entry.offers}
        self.is_step = any(offer.HasField("step") for offer in self.offers.values())
        self.awaited_call = "step" if self.is_step else "average"
        self._key, self._attendance = key, attendance
        self.suspended = self._find_suspended(penalties)

    def in_state(self, state: pb.OfferState.ValueType) -> list[TrainerEntry]:
        return [entry for entry, offer in self.offers.items() if offer.state == state]

    def missing(self) -> list[TrainerEntry]:
        """Those that the round should wait for. An optimizer that has caught up is marked as no longer away."""
        entries, attendance = self.run.entries, self._attendance
        able = [e for e in entries if e not in self.offers and not e.trainer.paused and e.id not in self.suspended]
        lineages = {entry.trainer.training.lineage for entry, offer in self.offers.items() if offer.HasField("step")}
        if self.round > 1 and lineages:
            # A run under way does not wait for a download.
            able = [entry for entry in able if entry.at_head or entry.trainer.training.returning]
            for entry in able:  # a mismatched optimizer is at the head too, but of a lineage of its own
                if attendance.is_away(entry.id) and entry.trainer.training.lineage in lineages:
                    attendance.attended(entry.id, self.round - 1)
        return [entry for entry in able if attendance.expects(entry.id, self.round)]

    def others_than(self, entries: list[TrainerEntry]) -> list[TrainerEntry]:
        excluded = set(entries)
        return [entry for entry in self.run.entries if entry not in excluded]

    def waits_elsewhere(self, entry: TrainerEntry) -> bool:
        return any(key != self._key and offer.state == pb.OFFER_STATE_READY for key, offer in entry.offers.items())

    def why_too_few(self, ready: list[TrainerEntry], peers: int, all_runs: Iterable[str]) -> str:
        run = self.run
        if len(run.entries) < self.min_trainers:
            reason = (
                f"run {quoted(run.name)} needs {self.min_trainers} trainers for a round and has only "
                f"{names_of(run.entries)}, in a swarm of {peers} peer(s)"
            )
            if others := [name for name in all_runs if name != run.name]:
                reason += f". Its other runs: {list_names(others)}.{suggest(run.name, others)}".rstrip(".")
            return reason
        idle = self.others_than(ready)
        return f"{len(ready)} of the {self.min_trainers} trainers needed are ready: {self.why_idle(idle)}"

    def why_idle(self, entries: list[TrainerEntry]) -> str:
        return "; ".join(map(self._describe_idle, entries[:5]))

    def _describe_idle(self, entry: TrainerEntry) -> str:
        if entry.id in self.suspended:
            return self.suspended[entry.id]
        if entry.trainer.paused:
            return f"{quoted(entry.name)} is paused"
        if entry in self.offers:
            return f"{quoted(entry.name)} had no usable tensors for this round"
        if entry.offers:
            return f"{quoted(entry.name)} is waiting on key {list_names(entry.offers)}, not {quoted(self._key)}"
        if self.is_step and entry.trainer.HasField("training") and not entry.at_head:
            return f"{quoted(entry.name)} is catching up"
        return f"{quoted(entry.name)} has not called {self.awaited_call}"

    def _find_suspended(self, penalties: Penalties) -> dict[str, str]:
        """Why trainers sit out, by id. Those with poor links do not, if the run cannot do without them."""
        entries = self.run.entries
        suspended = {entry.id: why for entry in entries if (why := penalties.why_suspended(entry.host.info.id))}
        if not suspended or sum(e.id not in suspended and self._is_present(e) for e in entries) >= self.min_trainers:
            return suspended
        return {e.id: suspended[e.id] for e in entries if penalties.is_strictly_suspended(e.host.info.id)}

    def _is_present(self, entry: TrainerEntry) -> bool:
        is_away = not entry.at_head if self.is_step else self._attendance.is_away(entry.id)
        return entry in self.offers or not (entry.trainer.paused or is_away)


def names_of(entries: list[TrainerEntry]) -> str:
    return list_names(entry.name for entry in entries)
