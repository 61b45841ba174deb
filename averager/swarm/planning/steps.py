"""One step from its trainers' offers. The leader relays their metadata unread."""

import functools
import operator
from collections import Counter
from collections.abc import Sequence

from averager.swarm.membership.runs import Run, TrainerEntry
from averager.wire import metrics, pb


def combine_steps(steps: Sequence[pb.Step], at_head: TrainerEntry, run: Run) -> pb.Step:
    """Takes the trainers' steps in order of precedence. Differing metadata become proposals, in that order."""
    unused = functools.reduce(operator.and_, (int.from_bytes(step.unused, "little") for step in steps))
    combined = pb.Step(history=steps[0].history, unused=unused.to_bytes(len(steps[0].unused), "little"))
    combined.history.origin, combined.history.era = at_head.history.origin, at_head.history.era
    if at_head.standing.tally.HasField("furthest"):
        combined.furthest.CopyFrom(at_head.standing.tally.furthest)
    combined.tables.extend(steps[0].tables)
    combined.fragments, combined.lr_scale = steps[0].fragments, run.controls.lr_scale
    combined.metrics.extend(metrics.combined(metric for step in steps for metric in step.metrics))
    combined.cursors.extend(run.cursors)
    votes = Counter(step.note for step in steps)
    if len(votes) == 1:
        combined.note = steps[0].note
    else:
        combined.proposals.extend(pb.Proposal(metadata=data, votes=count) for data, count in votes.items())
    return combined
