"""What the first release expects of a leader. Nothing else in `swarm` may read a step's metadata."""

from collections.abc import Iterable

from averager.wire import pb
from averager.wire.features import METADATA_VOTE
from averager.wire.step_metadata import with_metadata_chosen


def adapt_plan(plan: pb.Plan, receivers: Iterable[pb.PeerInfo | pb.Trainer]) -> pb.Plan:
    """Its trainers cannot choose among proposals, so the leader makes the choice that newer ones would."""
    if plan.step.proposals and not all(METADATA_VOTE in receiver.features for receiver in receivers):
        return with_metadata_chosen(plan)
    return plan
