"""How a committed step advances a history. Peers, trainers and replay all call this, so their ids agree."""

import hashlib

from averager import limits
from averager.wire import pb


def history_after(plan: pb.Plan) -> pb.History:
    before = plan.step.history
    return pb.History(
        samples=min(before.samples + round(sum(c.weight for c in plan.contributions)), limits.COUNT),
        step=limits.after(before.step),
        id=hashlib.blake2b(before.id + plan.attempt.encode(), digest_size=16).digest(),
    )


def advance_training(training: pb.Training, plan: pb.Plan) -> None:
    training.history.CopyFrom(history_after(plan))
    training.accumulated, training.returning = 0, False
