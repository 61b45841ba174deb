"""Means of logged values, by samples. What is not finite or is past a limit is left out, wherever it turns up."""

from collections.abc import Iterable

from averager import limits
from averager.wire import pb


def is_usable_name(name: str) -> bool:
    return 0 < len(name) <= limits.METRIC_NAME_CHARACTERS


def combined(metrics: Iterable[pb.Metric]) -> list[pb.Metric]:
    """One for each name. If there are too many names, the first ones count."""
    by_name: dict[str, pb.Metric] = {}
    for metric in filter(_is_usable, metrics):
        if total := by_name.get(metric.name):
            total.samples = min(total.samples + metric.samples, limits.COUNT)
            total.mean += (metric.mean - total.mean) * metric.samples / total.samples
        elif len(by_name) < limits.METRICS:
            by_name[metric.name] = pb.Metric(name=metric.name, mean=metric.mean, samples=metric.samples)
    return list(by_name.values())


def means_of(metrics: Iterable[pb.Metric]) -> dict[str, float]:
    return {metric.name: metric.mean for metric in combined(metrics)}


def _is_usable(metric: pb.Metric) -> bool:
    is_in_range = abs(metric.mean) <= limits.METRIC_VALUE and 0 < metric.samples <= limits.COUNT
    return is_in_range and is_usable_name(metric.name)
