"""The leader chooses a step's metadata itself if it cannot relay the proposals. Nothing else in `swarm` may read it."""

from collections.abc import Iterable

from averager import limits
from averager.wire import pb
from averager.wire.features import METADATA_VOTE
from averager.wire.step_metadata import with_metadata_chosen


def adapt_plan(plan: pb.Plan, receivers: Iterable[pb.PeerInfo | pb.Trainer]) -> pb.Plan:
    sizes = [len(proposal.metadata) for proposal in plan.step.proposals]
    fits = len(sizes) <= limits.PROPOSALS and sum(sizes) <= limits.PROPOSAL_BYTES
    can_relay = fits and all(METADATA_VOTE in receiver.features for receiver in receivers)
    return plan if can_relay else with_metadata_chosen(plan)
