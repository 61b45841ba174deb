"""Features: what a peer or trainer can do beyond the first release, which lists none.

Nobody is sent what it has not listed. A release only adds features, so of two lists the longer one is newer.
"""

from collections.abc import Iterable
from typing import Any

from averager.text import list_names, quoted
from averager.wire import pb
from averager.wire.formats import FORMATS
from averager.wire.greetings import describe

ACKNOWLEDGE = "acknowledge"  # a server frees a mean once its trainer says that it has arrived
METADATA_VOTE = "metadata-vote"  # trainers choose a step's metadata themselves, among the plan's proposals
CHANGING_TABLES = "changing-tables"  # a step averages the buffers of any shape that its trainers have changed
KEEPER = "keeper"  # a leader sends keepers the steps' means, and ranks histories by origin and era
WAITING_ALONE = "waiting-alone"  # a peer lets a trainer wait on when the others have left
FRAGMENTS = "fragments"  # a step may carry a part of the weights
CHANGES = "changes"  # a follower takes a roster or a plan as its difference from the last
HEAD_START = "head-start"  # chunks leave under a forecast, and a next phase starts before the last one's verdict
CHRONICLE = "chronicle"  # a peer adds up its runs' metrics and credits, and hands them to the next leader
CONTROLS = "controls"  # a leader pauses and stops runs, and a trainer scales a step's learning rate
LEASES = "leases"  # a leader hands out the positions of a dataset


def own_features() -> list[str]:
    of_rounds = {ACKNOWLEDGE, CHANGES, HEAD_START, *_features_of(FORMATS)}
    of_steps = {CHANGING_TABLES, FRAGMENTS, KEEPER, METADATA_VOTE, WAITING_ALONE}
    return sorted(of_rounds | of_steps | {CHRONICLE, CONTROLS, LEASES})


def needed_by(message: pb.Offer | pb.Plan) -> set[str]:
    """A value that this release does not know counts as a feature that nobody lists."""
    enums: list[tuple[Any, int]] = [(pb.Phase, message.phase), (pb.Reduction, message.reduction)]
    if isinstance(message, pb.Plan):
        dtypes = {message.result_dtype, *(contribution.wire_dtype for contribution in message.contributions)}
    else:
        dtypes = set() if message.state == pb.OFFER_STATE_SKIPPING else {message.wire_dtype}
        enums.append((pb.OfferState, message.state))
    unknown = {f"{enum.DESCRIPTOR.name} {n}" for enum, n in enums if n not in enum.DESCRIPTOR.values_by_number}
    of_step = {CHANGING_TABLES: message.step.tables, FRAGMENTS: message.step.fragments}
    return unknown | _features_of(dtypes) | {feature for feature, is_used in of_step.items() if is_used}


def lack_of(needed: set[str], member: pb.PeerInfo | pb.Trainer) -> str | None:
    """The reason to refuse a call, if a peer or a trainer lacks a feature that the call needs."""
    if not (missing := needed and needed.difference(member.features)):
        return None
    who = describe(member) if isinstance(member, pb.PeerInfo) else f"trainer {quoted(member.name)}"
    return f"This call needs the feature {list_names(sorted(missing))}, which {who} lacks. Upgrade Averager there."


def _features_of(dtypes: Iterable[pb.WireDtype]) -> set[str]:
    formats = {dtype: FORMATS.get(dtype) for dtype in dtypes}
    return {f"codec {f.name if f else dtype}" for dtype, f in formats.items() if not (f and f.is_universal)}
