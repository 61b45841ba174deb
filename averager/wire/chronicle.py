"""What a run's committed steps add up to: its metrics' curves, its credits and its cursors.

Credits never fall, even when the run goes back, so of two chronicles the one with more is the later.
"""

import bisect
from collections.abc import Iterable, Iterator

from averager import limits
from averager.identity import invite_of
from averager.wire import pb
from averager.wire.clipping import with_weight
from averager.wire.cursors import furthest
from averager.wire.history import history_after
from averager.wire.metrics import combined

_LARGEST_BATCH_BYTES = 3 * 2**19  # more than any one chronicle


def add_step(chronicle: pb.Chronicle, plan: pb.Plan) -> None:
    """It need not follow from the chronicle's last."""
    rewind(chronicle, plan.step.history)
    chronicle.history.CopyFrom(history_after(plan))
    chronicle.metrics.extend(combined(plan.step.metrics))
    curves = {curve.name: curve for curve in chronicle.curves}
    for metric in chronicle.metrics:
        if metric.name in curves or len(chronicle.curves) < limits.METRICS:
            curve = curves.get(metric.name) or chronicle.curves.add(name=metric.name, width=1)
            _add_point(curve, chronicle.history.step, metric.mean, 1)
            _thin(curve)
    for line in with_weight(plan.contributions):
        name = (invite_of(line.trainer) or line.name)[: limits.CREDITED_NAME_CHARACTERS]
        _raise_credit(chronicle, name, chronicle.credits.get(name, 0) + round(line.weight))
    _add_cursors(chronicle, plan.step.cursors)


def rewind(chronicle: pb.Chronicle, history: pb.History) -> None:
    chronicle.history.CopyFrom(history)
    chronicle.ClearField("metrics")
    for curve in chronicle.curves:
        kept = bisect.bisect_right(curve.steps, history.step)
        del curve.steps[kept:], curve.means[kept:], curve.counts[kept:]


def merged(own: pb.Chronicle, other: pb.Chronicle) -> pb.Chronicle:
    """The later one, or on a tie the other, with whatever more either gives to a name."""
    earlier, later = sorted([own, other], key=lambda chronicle: sum(chronicle.credits.values()))
    result = pb.Chronicle(run=later.run, history=later.history, metrics=combined(later.metrics), curves=later.curves)
    for name, samples in (*own.credits.items(), *other.credits.items()):
        _raise_credit(result, name, samples)
    _add_cursors(result, [*earlier.cursors, *later.cursors])
    return result


def first_that_fit(chronicles: Iterable[pb.Chronicle]) -> Iterator[pb.Chronicle]:
    """In one message."""
    room_bytes = _LARGEST_BATCH_BYTES
    for chronicle in chronicles:
        if (size_bytes := chronicle.ByteSize()) <= room_bytes:
            room_bytes -= size_bytes
            yield chronicle


def _raise_credit(chronicle: pb.Chronicle, name: str, samples: int) -> None:
    if name in chronicle.credits or len(chronicle.credits) < limits.CREDITED_NAMES:
        chronicle.credits[name] = min(max(chronicle.credits[name], samples), limits.COUNT)


def _add_cursors(chronicle: pb.Chronicle, cursors: Iterable[pb.Cursor]) -> None:
    cursors = furthest([*chronicle.cursors, *cursors])
    chronicle.ClearField("cursors")
    chronicle.cursors.extend(cursors)


def _add_point(curve: pb.Curve, step: int, mean: float, count: int) -> None:
    if not curve.steps or (curve.steps[-1] - 1) // curve.width != (step - 1) // curve.width:
        curve.steps.append(step)
        curve.means.append(mean)
        curve.counts.append(count)
    else:
        curve.steps[-1], curve.counts[-1] = step, min(curve.counts[-1] + count, limits.COUNT)
        curve.means[-1] += (mean - curve.means[-1]) * count / curve.counts[-1]


def _thin(curve: pb.Curve) -> None:
    while len(curve.steps) > limits.CURVE_POINTS:
        points = list(zip(curve.steps, curve.means, curve.counts, strict=True))
        curve.CopyFrom(pb.Curve(name=curve.name, width=2 * curve.width))
        for point in points:
            _add_point(curve, *point)
