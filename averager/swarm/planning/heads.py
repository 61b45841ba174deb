"""The one rule for optimizers: the history with the most samples is the head, the longest-standing trainer's
on a tie. Only trainers at the head are averaged, and the rest catch up to it."""

import hashlib
from collections.abc import Sequence

from averager import limits
from averager.swarm.membership.runs import Entry, Run
from averager.swarm.state.peers import is_dialable
from averager.wire import pb
from averager.wire.step_metadata import choose_note

_DONORS_NAMED = 4


def history_after(plan: pb.Plan) -> pb.History:
    before = plan.step.history
    return pb.History(
        samples=min(before.samples + round(sum(c.weight for c in plan.contributions)), limits.COUNT),
        step=limits.after(before.step),
        id=hashlib.blake2b(before.id + plan.attempt.encode(), digest_size=16).digest(),
    )


def advance(training: pb.Training, plan: pb.Plan) -> None:
    training.history.CopyFrom(history_after(plan))
    training.accumulated, training.returning = 0, False


def combine_steps(steps: Sequence[pb.Step], reduction: pb.Reduction.ValueType) -> pb.Step:
    """Takes the contributors' steps, in order of precedence."""
    unused = -1
    for step in steps:
        unused &= int.from_bytes(step.unused, "little")
    first, note = steps[0], choose_note([step.note for step in steps], by_vote=reduction != pb.REDUCTION_MEAN)
    return pb.Step(history=first.history, note=note, unused=unused.to_bytes(len(first.unused), "little"))


def tally_run(run: Run) -> None:
    """Marks who is at the head, and writes each optimizer's tally into its standing."""
    lineages: dict[bytes, list[Entry]] = {}
    for entry in run.entries:
        if entry.trainer.HasField("training"):
            lineages.setdefault(entry.trainer.training.lineage, []).append(entry)
    for entries in lineages.values():
        _tally_lineage(entries, run.min_trainers)


def _tally_lineage(entries: list[Entry], min_trainers: int) -> None:
    head = max((entry.trainer.training.history for entry in entries), key=lambda history: history.samples)
    for entry in entries:
        entry.at_head = entry.trainer.training.history.id == head.id
    leading = [entry for entry in entries if entry.at_head]
    due = _is_due(leading, min_trainers)
    for entry in entries:
        if any(offer.state == pb.OFFER_STATE_PLANNED for offer in _step_offers(entry)):
            continue  # it only looks behind to those that heard the verdict first
        training = entry.trainer.training
        tally = pb.HeadStatus(serial=training.serial, history_id=training.history.id, due=due and entry.at_head)
        if not entry.at_head:
            tally.head.CopyFrom(head)
            tally.donors.extend(_donors(entry, leading))
        entry.standing.tally.CopyFrom(tally)


def _is_due(leading: list[Entry], min_trainers: int) -> bool:
    offering = sum(bool(_step_offers(entry)) for entry in leading)
    if not (target := leading[0].trainer.training.target_batch_size):
        return offering >= min_trainers
    return offering > 0 or target <= sum(e.trainer.training.accumulated for e in leading if not e.trainer.paused)


def _donors(asker: Entry, leading: list[Entry]) -> list[pb.Donor]:
    """Near ones first. Askers start at different places, so that no donor's link carries them all."""
    first = asker.standing.seniority % len(leading)
    nearest = sorted(
        leading[first:] + leading[:first],
        key=lambda entry: (entry.host is not asker.host, not is_dialable(entry.host.info)),
    )
    return [pb.Donor(trainer=entry.id, name=entry.name, peer=entry.host.info.id) for entry in nearest[:_DONORS_NAMED]]


def _step_offers(entry: Entry) -> list[pb.Offer]:
    return [offer for offer in entry.offers.values() if offer.HasField("step")]
