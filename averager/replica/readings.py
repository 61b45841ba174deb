"""What the plans of a replica's steps have said beside the means: the last one's metrics, and the data's cursors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from averager.wire import pb
from averager.wire.cursors import furthest
from averager.wire.metrics import combined


class Readings(NamedTuple):
    metrics: Sequence[pb.Metric] = ()
    cursors: Sequence[pb.Cursor] = ()

    @classmethod
    def of(cls, snapshot: Mapping[str, Any]) -> "Readings":
        """The first release's has none."""
        cursors = (pb.Cursor(length=length, position=at, seed=seed) for length, at, seed in snapshot.get("cursors", ()))
        return cls(metrics_from_tree(snapshot.get("metrics", ())), furthest(cursors))

    @property
    def means(self) -> dict[str, float]:
        return {metric.name: metric.mean for metric in self.metrics}

    def after(self, step: pb.Step) -> "Readings":
        return Readings(combined(step.metrics), furthest([*self.cursors, *step.cursors]))

    def as_tree(self) -> dict[str, Any]:
        cursors = [[cursor.length, cursor.position, cursor.seed] for cursor in self.cursors]
        return {"metrics": metrics_as_tree(self.metrics), "cursors": cursors}


def metrics_as_tree(metrics: Iterable[pb.Metric]) -> list[list[Any]]:
    return [[metric.name, metric.mean, metric.samples] for metric in metrics]


def metrics_from_tree(tree: Iterable[Sequence[Any]]) -> list[pb.Metric]:
    return combined(pb.Metric(name=name, mean=mean, samples=samples) for name, mean, samples in tree)
