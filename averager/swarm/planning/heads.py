"""The leader's one rule for optimizers. It compares histories, and relays the rest of a step unread.

The history with the most samples is the head, and on a tie the longest-standing trainer's. Only trainers at the head
are averaged, and the rest catch up to it. A step carries every table that any of its offers does.
"""

import functools
import operator
from collections import Counter
from collections.abc import Sequence

from averager import limits
from averager.swarm.membership.runs import Run, TrainerEntry
from averager.wire import pb
from averager.wire.greetings import is_dialable

_DONORS_NAMED = 4


def combine_steps(steps: Sequence[pb.Step]) -> pb.Step:
    """Takes the trainers' steps in order of precedence. Differing metadata become proposals, in that order."""
    unused = functools.reduce(operator.and_, (int.from_bytes(step.unused, "little") for step in steps))
    combined = pb.Step(history=steps[0].history, unused=unused.to_bytes(len(steps[0].unused), "little"))
    combined.tables.extend(steps[0].tables)
    votes = Counter(step.note for step in steps)
    if len(votes) == 1:
        combined.note = steps[0].note
    else:
        combined.proposals.extend(pb.Proposal(metadata=data, votes=count) for data, count in votes.items())
    return combined


def find_heads(run: Run) -> None:
    """Marks who is at the head, and writes each optimizer's head status into its standing."""
    lineages: dict[bytes, list[TrainerEntry]] = {}
    for entry in run.entries:
        if entry.trainer.training.lineage:  # a step that comes without one is refused, and its trainer then advertises
            lineages.setdefault(entry.trainer.training.lineage, []).append(entry)
    at_heads = [_mark_head(entries) for entries in lineages.values()]
    furthest = max(at_heads, key=lambda at_head: _samples(at_head[0]), default=[])
    for entries, at_head in zip(lineages.values(), at_heads, strict=True):
        further = furthest if _samples(furthest[0]) > _samples(at_head[0]) else []
        _write_statuses(entries, at_head, further, run.min_trainers)


def must_offer_again(entry: TrainerEntry) -> bool:
    """Whether its offer cannot be part of the next step as it is."""
    return not entry.at_head or bool(entry.standing.tally.tables)


def _mark_head(entries: list[TrainerEntry]) -> list[TrainerEntry]:
    head = max(entries, key=_samples).trainer.training.history
    for entry in entries:
        entry.at_head = entry.trainer.training.history.id == head.id
    return [entry for entry in entries if entry.at_head]


def _write_statuses(
    entries: list[TrainerEntry], at_head: list[TrainerEntry], further: list[TrainerEntry], min_trainers: int
) -> None:
    head, due = max(entries, key=_samples).trainer.training.history, _is_due(at_head, min_trainers)
    other_lineage = pb.OtherLineage(is_training=not all(entry.trainer.paused for entry in further))
    other_lineage.lineage = further[0].trainer.training.lineage if further else b""
    tables = set(_tables_of_step(at_head))
    for entry in entries:
        if any(offer.state == pb.OFFER_STATE_PLANNED for offer in _step_offers(entry)):
            continue  # its verdict is on the way, so it only seems to be behind
        training = entry.trainer.training
        status = pb.HeadStatus(serial=training.serial, history_id=training.history.id, due=due and entry.at_head)
        if not entry.at_head:
            status.head.CopyFrom(head)
            status.donors.extend(_donors(entry, at_head))
        elif tables:
            status.tables.extend(sorted(tables - _tables(entry)))
        if further:
            status.other_lineage.MergeFrom(other_lineage)
            status.other_lineage.donors.extend(_donors(entry, further))
        entry.standing.tally.CopyFrom(status)


def _is_due(at_head: list[TrainerEntry], min_trainers: int) -> bool:
    offering = sum(bool(_step_offers(entry)) for entry in at_head)
    if not (target := at_head[0].trainer.training.target_batch_size):
        return offering >= min_trainers
    return offering > 0 or target <= sum(e.trainer.training.accumulated for e in at_head if not e.trainer.paused)


def _donors(asker: TrainerEntry, at_head: list[TrainerEntry]) -> list[pb.Donor]:
    """Those on the same peer first, then dialable ones. The list is rotated for each asker, to spread the load."""
    first = asker.standing.seniority % len(at_head)
    nearest = sorted(
        at_head[first:] + at_head[:first],
        key=lambda entry: (entry.host is not asker.host, not is_dialable(entry.host.info)),
    )
    return [pb.Donor(trainer=entry.id, name=entry.name, peer=entry.host.info.id) for entry in nearest[:_DONORS_NAMED]]


def _samples(entry: TrainerEntry) -> int:
    return entry.trainer.training.history.samples


def _tables_of_step(at_head: list[TrainerEntry]) -> list[int]:
    """What was asked for counts too. Two offers that each lack the other's table are both refused, and then gone."""
    asked = [e.standing.tally.tables for e in at_head if e.standing.tally.history_id == e.trainer.training.history.id]
    return sorted(set().union(*asked, *map(_tables, at_head)))[: limits.TABLES]


def _tables(entry: TrainerEntry) -> set[int]:
    return {table for offer in _step_offers(entry) for table in offer.step.tables}


def _step_offers(entry: TrainerEntry) -> list[pb.Offer]:
    return [offer for offer in entry.offers.values() if offer.HasField("step")]
