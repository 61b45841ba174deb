"""How a committed step advances a history, and which histories a run may go on from.

Peers, trainers, keepers and replay all call this, so their ids agree.
"""

import hashlib

from averager import limits
from averager.wire import pb

ORIGIN_BYTES = 8


def history_after(plan: pb.Plan, own: pb.History | None = None) -> pb.History:
    """`own` is the caller's history before the step. It has the origin and era that the first release leaves out."""
    before = plan.step.history
    known = own if own and before.step and not before.origin else before
    new_id = hashlib.blake2b(before.id + plan.attempt.encode(), digest_size=16).digest()
    return pb.History(
        samples=min(before.samples + round(sum(c.weight for c in plan.contributions)), limits.COUNT),
        step=limits.after(before.step),
        id=new_id,
        origin=known.origin if before.step else new_id[:ORIGIN_BYTES],
        era=known.era,
    )


def advance_training(training: pb.Training, plan: pb.Plan) -> None:
    training.history.CopyFrom(history_after(plan, training.history))
    training.accumulated, training.returning = 0, False


def revised(history: pb.History, *, origin: bytes, era: int) -> pb.History:
    return pb.History(samples=history.samples, step=history.step, id=history.id, origin=origin, era=era)


def origin_of(history: pb.History) -> bytes:
    """One that the first release has made has none, and is taken to begin where it is now."""
    return history.origin or (history.id[:ORIGIN_BYTES] if history.step else b"")


def rank_of(history: pb.History) -> tuple[int, int]:
    return history.era, history.samples


def allows(directive: pb.Directive | None, history: pb.History) -> bool:
    """After a rollback only the restored history may go on. After a reset any may that is known not to have ended."""
    if directive is None or history.era == directive.era:
        return True
    has_ended = history.step and history.origin in (b"", *directive.ended_origins)
    return not (directive.HasField("rollback_step") or has_ended)
