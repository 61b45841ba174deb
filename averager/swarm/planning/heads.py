"""The leader's one rule for optimizers. It compares histories, and relays the rest of a step unread.

The history with the most samples is the head, and on a tie the longest-standing trainer's. Only trainers at the head
are averaged, and the rest catch up to it.
"""

import functools
import operator
from collections import Counter
from collections.abc import Sequence

from averager.swarm.membership.runs import Run, TrainerEntry
from averager.wire import pb
from averager.wire.greetings import is_dialable

_DONORS_NAMED = 4


def combine_steps(steps: Sequence[pb.Step]) -> pb.Step:
    """Takes the trainers' steps in order of precedence. Differing metadata become proposals, in that order."""
    unused = functools.reduce(operator.and_, (int.from_bytes(step.unused, "little") for step in steps))
    combined = pb.Step(history=steps[0].history, unused=unused.to_bytes(len(steps[0].unused), "little"))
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
    for entries in lineages.values():
        _find_head(entries, run.min_trainers)


def _find_head(entries: list[TrainerEntry], min_trainers: int) -> None:
    head = max((entry.trainer.training.history for entry in entries), key=lambda history: history.samples)
    for entry in entries:
        entry.at_head = entry.trainer.training.history.id == head.id
    at_head = [entry for entry in entries if entry.at_head]
    due = _is_due(at_head, min_trainers)
    for entry in entries:
        if any(offer.state == pb.OFFER_STATE_PLANNED for offer in _step_offers(entry)):
            continue  # its verdict is on the way, so it only seems to be behind
        training = entry.trainer.training
        status = pb.HeadStatus(serial=training.serial, history_id=training.history.id, due=due and entry.at_head)
        if not entry.at_head:
            status.head.CopyFrom(head)
            status.donors.extend(_donors(entry, at_head))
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


def _step_offers(entry: TrainerEntry) -> list[pb.Offer]:
    return [offer for offer in entry.offers.values() if offer.HasField("step")]
