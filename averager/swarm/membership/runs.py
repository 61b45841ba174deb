"""The leader's list of trainers and keepers, by run.

- Names are unique in a run, and seniority is the order of joining. Both outlast a change of leader.
- A run is deserted when a clean departure leaves too few trainers, until a newcomer arrives. A trainer that was away
  at the time is told when it is back.
- Keepers are no trainers: they count towards nothing, and no round waits for them to be ready.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from averager import limits
from averager.swarm.membership.roster import PeerEntry, Roster
from averager.wire import pb
from averager.wire.greetings import is_dialable


@dataclass(slots=True, eq=False)
class TrainerEntry:
    """A trainer: what it reports, the standing that the leader gives it, and the peer that hosts it."""

    trainer: pb.Trainer
    standing: pb.Standing
    host: PeerEntry
    offers: dict[str, pb.Offer] = field(default_factory=dict)  # by key
    at_head: bool = False
    history: pb.History = field(default_factory=pb.History)  # at the head, with the origin and era for its next step
    step_refusal: pb.Refusal | None = None  # set if it can take part in no step

    @property
    def id(self) -> str:
        return self.standing.trainer

    @property
    def name(self) -> str:
        return self.standing.name

    @property
    def replica(self) -> pb.Training:
        return self.trainer.training

    def refuse(self, key: str, fault: pb.Fault.ValueType, reason: str) -> None:
        offer = self.offers.pop(key)
        refusal = pb.Refusal(trainer=self.id, key=key, serial=offer.serial, fault=fault, reason=reason)
        self.host.report.offers.remove(offer)
        self.host.send(pb.Order(refusal=refusal))


@dataclass(slots=True, eq=False)
class KeeperEntry:
    replica: pb.Keeper
    standing: pb.Standing
    host: PeerEntry
    at_head: bool = False
    history: pb.History = field(default_factory=pb.History)

    @property
    def id(self) -> str:
        return self.replica.id

    @property
    def name(self) -> str:
        return self.host.info.name


Holder = TrainerEntry | KeeperEntry  # of a replica


@dataclass(slots=True)
class Run:
    name: str
    entries: list[TrainerEntry]  # the longest-standing first
    keepers: list[KeeperEntry] = field(default_factory=list)
    hold: str = ""  # why no step can be taken just now
    head: pb.History = field(default_factory=pb.History)
    controls: pb.Controls = field(default_factory=pb.Controls)
    cursors: list[pb.Cursor] = field(default_factory=list)  # beyond every lease

    @property
    def is_busy(self) -> bool:
        return any(o.state == pb.OFFER_STATE_PLANNED for entry in self.entries for o in entry.offers.values())

    @property
    def is_able_to_move(self) -> bool:
        return self.controls.state == pb.RUN_STATE_RUNNING and len(self.entries) >= self.min_trainers

    @property
    def min_trainers(self) -> int:
        return max(entry.trainer.min_trainers for entry in self.entries)

    @property
    def patience_seconds(self) -> float:
        return max(entry.trainer.patience_seconds for entry in self.entries)


class TrainerRegistry:
    def __init__(self, roster: Roster, annotate: Callable[[Run], None], on_lost: Callable[[TrainerEntry], None]):
        """`annotate` may add to a run's standings before they are sent."""
        self._roster, self._annotate, self._on_lost = roster, annotate, on_lost
        self._known: dict[str, TrainerEntry] = {}  # as of the last look
        self._deserters: dict[str, str] = {}  # who left last, for the latest runs that are deserted
        self.keepers: list[KeeperEntry] = []
        self.all_runs: list[Run] = []  # with those that are only kept

    def runs(self) -> dict[str, Run]:
        """Groups the reported trainers by run, admitting newcomers and releasing those that leave."""
        # After a server's restart a trainer shows on the old peer and on the new. The later one has it.
        everyone = {e.id: e for follower in self._roster.followers.values() for e in self._entries(follower)}
        runs = {}
        for name, entries in self._group(everyone).items():
            self._admit(name, entries)
            staying = [entry for entry in entries if not entry.trainer.leaving]
            run = Run(name, sorted(staying, key=lambda entry: (entry.standing.seniority, entry.id)))
            self._release([entry for entry in entries if entry.trainer.leaving], run)
            if staying:
                runs[name] = run
        for entry in self._known.values():
            if entry.id not in everyone and entry.standing.seniority and not entry.standing.released:
                self._on_lost(entry)
        self._known, self.all_runs = everyone, self._with_keepers(runs)
        for run in self.all_runs:
            self._annotate(run)
        for holder in list[Holder]([*everyone.values(), *self.keepers]):
            _send_standing(holder)
        return runs

    def _with_keepers(self, runs: dict[str, Run]) -> list[Run]:
        """Gives the runs their keepers, and adds the runs that have nothing else."""
        hosts, kept = self._roster.followers.values(), dict(runs)
        self.keepers = [KeeperEntry(k, pb.Standing(trainer=k.id), host) for host in hosts for k in host.report.keepers]
        for keeper in self.keepers:
            kept.setdefault(keeper.replica.run, Run(keeper.replica.run, [])).keepers.append(keeper)
        return list(kept.values())

    def _group(self, everyone: dict[str, TrainerEntry]) -> dict[str, list[TrainerEntry]]:
        """By run. If the swarm is full, trainers that were admitted before keep their places."""
        grouped: dict[str, list[TrainerEntry]] = {}
        placed = 0
        for entry in sorted(everyone.values(), key=lambda entry: not entry.standing.seniority):
            if placed < limits.TRAINERS and (entry.trainer.run in grouped or len(grouped) < limits.RUNS):
                grouped.setdefault(entry.trainer.run, []).append(entry)
                placed += 1
            else:
                _turn_away(entry, f"The swarm is full: it takes {limits.RUNS} runs and {limits.TRAINERS:,} trainers.")
        return grouped

    def _entries(self, follower: PeerEntry) -> list[TrainerEntry]:
        entries = {}
        for trainer in follower.report.trainers:
            known = self._known.get(trainer.id)
            standing = known.standing if known else pb.Standing(trainer=trainer.id)
            entries[trainer.id] = TrainerEntry(trainer, standing, follower)
        for offer in follower.report.offers:
            if entry := entries.get(offer.trainer):
                entry.offers[offer.key] = offer
        if len(follower.standings) > len(entries) + len(follower.report.keepers):
            follower.standings = {known: told for known, told in follower.standings.items() if known in entries}
        return list(entries.values())

    def _admit(self, run_name: str, entries: list[TrainerEntry]) -> None:
        new = [entry for entry in entries if not entry.standing.seniority]
        if not new:
            return
        names = {entry.name for entry in entries}
        seniority = max(max(entry.trainer.seniority, entry.standing.seniority) for entry in entries)
        # Those that an earlier leader admitted go first, and keep what it gave them.
        for entry in sorted(new, key=lambda entry: (not entry.trainer.seniority, entry.trainer.seniority)):
            wanted, standing = entry.trainer.name, entry.standing
            choices = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
            standing.name = next(name for name in choices if name not in names)
            names.add(standing.name)
            standing.seniority = entry.trainer.seniority or (seniority := limits.after(seniority))
            standing.deserted_by = entry.trainer.deserted_by or self._deserters.get(run_name, "")
        if any(not entry.trainer.seniority for entry in new):
            self._mark_deserted(run_name, entries, by="")

    def _release(self, leaving: list[TrainerEntry], run: Run) -> None:
        viable = bool(run.entries) and len(run.entries) >= run.min_trainers and self._has_successor()
        for entry in leaving:
            if not entry.standing.released and not viable:
                self._mark_deserted(run.name, run.entries, by=entry.name)
            entry.standing.released = True
        if viable:
            self._mark_deserted(run.name, run.entries, by="")

    def _mark_deserted(self, run_name: str, entries: list[TrainerEntry], by: str) -> None:
        for entry in entries:
            entry.standing.deserted_by = by
        self._deserters.pop(run_name, None)
        if by:
            self._deserters[run_name] = by
        if len(self._deserters) > limits.RUNS:
            del self._deserters[next(iter(self._deserters))]

    def _has_successor(self) -> bool:
        followers = self._roster.followers.values()
        return any(is_dialable(follower.info) and not follower.report.leaving for follower in followers)


def _turn_away(entry: TrainerEntry, reason: str) -> None:
    """Answers all that a trainer may be waiting for."""
    entry.standing.released = entry.trainer.leaving
    for key in list(entry.offers):
        entry.refuse(key, pb.FAULT_PEER, reason)
    if entry.trainer.HasField("training"):
        training = entry.trainer.training
        status = pb.HeadStatus(serial=training.serial, history_id=training.history.id, refusal=reason)
        entry.standing.tally.CopyFrom(status)


def _send_standing(entry: Holder) -> None:
    if entry.host.standings.get(entry.id) != entry.standing:
        order = pb.Order(standing=entry.standing)
        entry.host.standings[entry.id] = order.standing
        entry.host.send(order)
