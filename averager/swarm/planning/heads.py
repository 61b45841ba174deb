"""Where each optimizer and keeper stands towards its run's head, and what the leader tells it of that.

Only trainers at the head are averaged, and the rest catch up to it. A step carries every table that any of its offers
does.
"""

from collections.abc import Sequence

from averager import limits
from averager.swarm.membership.runs import Holder, KeeperEntry, Run, TrainerEntry
from averager.swarm.planning.first_vote import FirstVote
from averager.swarm.planning.ranking import Ranking
from averager.swarm.state import NodeState
from averager.text import quoted
from averager.wire import pb
from averager.wire.greetings import is_dialable

_DONORS_NAMED = 4


class Heads:
    def __init__(self, state: NodeState) -> None:
        self._directives, self._furthest = state.directives, state.ledger.furthest
        self._vote = FirstVote(state.clock)

    def mark(self, run: Run) -> None:
        """Marks who is at the head, and writes each one's head status into its standing."""
        directive = self._directives.by_run.get(run.name)
        ranking = Ranking(run, directive, self._furthest.of(run.name))
        if ranking.foremost:
            self._furthest.reach(run.name, ranking.foremost.history)
            run.hold = self._vote.why_open(run, ranking)
        elif directive and directive.HasField("rollback_step"):
            run.hold = _why_rollback_waits(run, directive)
        # A step that comes without a lineage is refused, and its trainer then advertises.
        lineages: dict[bytes, list[TrainerEntry]] = {}
        for entry in ranking.trainers:
            lineages.setdefault(entry.replica.lineage, []).append(entry)
        main = ranking.foremost.replica.lineage if ranking.foremost else b""
        at_main_head = _mark_head([*lineages.get(main, ()), *run.keepers], head := ranking.head_of(main))
        run.head = head or run.head
        common = _status_for_all(run, ranking)
        for lineage, entries in lineages.items():
            at_head = at_main_head if lineage == main else _mark_head(entries, ranking.head_of(lineage))
            is_main_further = lineage != main and _samples(at_main_head) > _samples(at_head)
            _write_statuses(run, entries, at_head, at_main_head if is_main_further else [], common)
            for entry in entries if not (at_head or run.hold) else ():
                _shut_out(entry, run, ranking.guardian)
        losers = self._vote.losers.get(run.name, ())
        for entry in ranking.trainers if losers else ():
            entry.standing.tally.is_outvoted = not entry.at_head and entry.history.id in losers
        for keeper in run.keepers:
            _write_keepers_status(keeper, at_main_head, main)
            keeper.standing.tally.has_no_trainers = not run.entries


def must_offer_again(entry: TrainerEntry) -> bool:
    """Whether its offer cannot be part of the next step as it is."""
    return not entry.at_head or bool(entry.standing.tally.tables)


def _mark_head(holders: Sequence[Holder], head: pb.History | None) -> list[Holder]:
    at_head = [holder for holder in holders if head and holder.history.id == head.id]
    for holder in at_head:
        holder.at_head, holder.history = True, head or holder.history
    return at_head


def _status_for_all(run: Run, ranking: Ranking) -> pb.HeadStatus:
    is_stepping = any(_is_planned(entry) for entry in ranking.trainers)  # then the furthest step is on its way
    is_behind = not all(_has_saved_head(keeper, ranking) for keeper in run.keepers)
    furthest = None if is_stepping else ranking.lost()
    return pb.HeadStatus(hold=run.hold, furthest=furthest, has_keeper=bool(run.keepers), keeper_is_behind=is_behind)


def _has_saved_head(keeper: KeeperEntry, ranking: Ranking) -> bool:
    has_lineage = ranking.foremost and keeper.replica.lineage == ranking.foremost.replica.lineage
    return bool(keeper.at_head and has_lineage and keeper.replica.saved_step >= keeper.history.step)


def _write_statuses(
    run: Run, entries: list[TrainerEntry], at_head: list[Holder], further: list[Holder], common: pb.HeadStatus
) -> None:
    current = [entry for entry in entries if entry.at_head]
    due, tables = _is_due(current, run.min_trainers), set(_tables_of_step(current))
    for entry in entries:
        if _is_planned(entry):
            continue  # its verdict is on the way, so it only seems to be behind
        status = pb.HeadStatus(serial=entry.replica.serial, history_id=entry.history.id, due=due and entry.at_head)
        status.MergeFrom(common)
        if at_head and not (entry.at_head or run.hold):
            status.head.CopyFrom(at_head[0].history)
            status.donors.extend(_donors(entry, at_head))
        elif tables:
            status.tables.extend(sorted(tables - _tables(entry)))
        if further:
            status.other_lineage.lineage = further[0].replica.lineage
            status.other_lineage.is_training = not all(
                isinstance(h, TrainerEntry) and h.trainer.paused for h in further
            )
            status.other_lineage.donors.extend(_donors(entry, further))
        entry.standing.tally.CopyFrom(status)


def _write_keepers_status(keeper: KeeperEntry, at_head: list[Holder], lineage: bytes) -> None:
    """One at the head is told of trainers too, since it needs a snapshot now and then if it cannot apply steps."""
    status = keeper.standing.tally
    status.history_id = keeper.replica.history.id
    if _samples(at_head):
        status.lineage = lineage
        status.head.CopyFrom(at_head[0].history)
        donors = [holder for holder in at_head if isinstance(holder, TrainerEntry) or not keeper.at_head]
        status.donors.extend(_donors(keeper, donors) if donors else ())


def _shut_out(entry: TrainerEntry, run: Run, guardian: Holder | None) -> None:
    """For a trainer whose lineage has no history that the run may go on from."""
    if guardian:
        reason = (
            f"Run {quoted(run.name)} is kept at step {guardian.history.step} on {quoted(guardian.name)}, for another "
            "model or other settings than this trainer's. Choose another run name, or start anew with "
            "`averager run reset`."
        )
        entry.step_refusal = pb.Refusal(fault=pb.FAULT_MISMATCH, reason=reason)
    elif not _is_planned(entry):
        reason = (
            f"Run {quoted(run.name)} has been reset or rolled back, which has ended this trainer's history at step "
            f"{entry.history.step}. Start again without its checkpoint, and with an empty checkpoint_dir."
        )
        entry.step_refusal = pb.Refusal(fault=pb.FAULT_RUN_ENDED, reason=reason)
        entry.standing.tally.refusal, entry.standing.tally.has_ended = reason, True


def _why_rollback_waits(run: Run, directive: pb.Directive) -> str:
    step, stuck = directive.rollback_step, [keeper for keeper in run.keepers if keeper.replica.trouble]
    reasons = [f"run {quoted(run.name)} has been rolled back to step {step}, and waits for its keeper"]
    reasons += [f"{quoted(keeper.name)}: {keeper.replica.trouble}" for keeper in stuck[:2]]
    if run.keepers and not any(keeper.replica.lineage for keeper in run.keepers):
        reasons.append(f"{quoted(run.keepers[0].name)} holds nothing. If its files are gone, use `averager run reset`")
    return "; ".join(reasons)


def _is_due(at_head: list[TrainerEntry], min_trainers: int) -> bool:
    offering = sum(bool(_step_offers(entry)) for entry in at_head)
    if not (at_head and (target := at_head[0].replica.target_batch_size)):
        return offering >= min_trainers
    return offering > 0 or target <= sum(e.replica.accumulated for e in at_head if not e.trainer.paused)


def _donors(asker: Holder, at_head: Sequence[Holder]) -> list[pb.Donor]:
    """Keepers first, then those on the same peer, then dialable ones. Each asker's is rotated, to spread the load."""
    first = asker.standing.seniority % len(at_head)
    nearest = sorted(
        [*at_head[first:], *at_head[:first]],
        key=lambda h: (isinstance(h, TrainerEntry), h.host is not asker.host, not is_dialable(h.host.info)),
    )
    return [
        pb.Donor(trainer=h.id, name=h.name, peer=h.host.info.id, is_keeper=isinstance(h, KeeperEntry))
        for h in nearest[:_DONORS_NAMED]
    ]


def _samples(at_head: Sequence[Holder]) -> int:
    return at_head[0].history.samples if at_head else 0


def _tables_of_step(at_head: list[TrainerEntry]) -> list[int]:
    """What was asked for counts too. Two offers that each lack the other's table are both refused, and then gone."""
    asked = [e.standing.tally.tables for e in at_head if e.standing.tally.history_id == e.history.id]
    return sorted(set().union(*asked, *map(_tables, at_head)))[: limits.TABLES]


def _tables(entry: TrainerEntry) -> set[int]:
    return {table for offer in _step_offers(entry) for table in offer.step.tables}


def _is_planned(entry: TrainerEntry) -> bool:
    return any(offer.state == pb.OFFER_STATE_PLANNED for offer in _step_offers(entry))


def _step_offers(entry: TrainerEntry) -> list[pb.Offer]:
    return [offer for offer in entry.offers.values() if offer.HasField("step")]
