"""A report in Prometheus's text format. The names and labels are public, as docs/monitoring.md lists them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from averager import __version__
from averager.monitor.report import PeerReport, Report, RunReport, TrainerReport
from averager.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Subject = TypeVar("Subject")


@dataclass(frozen=True)
class _Measure(Generic[Subject]):
    name: str  # a counter's ends in _total
    help: str
    read: Callable[[Subject], float | None]  # None leaves the sample out


_SWARM: list[_Measure[Report]] = [
    _Measure("has_leader", "1 while this peer has a leader.", lambda r: r.leader is not None),
    _Measure("is_leader", "1 while this peer leads.", lambda r: r.leader == r.asked),
    _Measure("term", "Rises with each new leader.", lambda r: r.term),
    _Measure("peers", "Peers in the swarm.", lambda r: len(r.peers)),
    _Measure("troubles", "Things wrong with this peer's connections.", lambda r: len(r.troubles)),
    _Measure(
        "last_failure_age_seconds",
        "Time since the latest recent failure.",
        lambda r: r.failures[-1].age_seconds if r.failures else None,
    ),
]
_PEER: list[_Measure[PeerReport]] = [
    _Measure("peer_outbound_only", "1 if nobody can dial it.", lambda p: p.outbound_only),
    _Measure(
        "peer_link_bytes_per_second",
        "What its link has carried in recent rounds, each way.",
        lambda p: p.measured_mbps and p.measured_mbps * 1e6 / 8,
    ),
    _Measure("peer_share_ratio", "The part of the tensors that it reduces.", lambda p: p.share),
]
_RUN: list[_Measure[RunReport]] = [
    _Measure("run_trainers", "Trainers in the run.", lambda r: len(r.trainers)),
    _Measure("run_min_trainers", "The fewest that a round needs.", lambda r: r.min_trainers),
    _Measure("run_rounds_total", "Rounds committed under this leader.", lambda r: r.rounds),
    _Measure("run_last_round_seconds", "From the last round's plan to its commit.", lambda r: r.last_round_seconds),
]
_TRAINER: list[_Measure[TrainerReport]] = [
    _Measure("trainer_paused", "1 while rounds do not wait for it.", lambda t: t.paused),
    _Measure("trainer_step", "Its optimizer's swarm step.", lambda t: t.step),
    _Measure("trainer_samples_per_second", "Its recent weight a second.", lambda t: t.samples_per_second),
    _Measure("trainer_rounds_total", "Rounds that it has received.", lambda t: t.rounds),
    _Measure("trainer_awaited_seconds_total", "Time that others waited for it.", lambda t: t.awaited_seconds),
    _Measure("trainer_clipped_rounds_total", "Rounds that capped its norm or weight.", lambda t: t.clipped_rounds),
    _Measure("trainer_sent_bytes_total", "What has left its process.", lambda t: t.bytes_sent),
    _Measure("trainer_encoded_bytes_total", "Size of its contributions in its codec.", lambda t: t.encoded_bytes),
    _Measure("trainer_fp32_bytes_total", "Their size as dense float32.", lambda t: t.fp32_bytes),
    _Measure("trainer_communication_seconds_total", "Time inside rounds.", lambda t: t.communication_seconds),
    _Measure("trainer_compute_seconds_total", "Time between rounds.", lambda t: t.compute_seconds),
]


def exposition(report: Report) -> bytes:
    return generate_latest(_ReportCollector(report))


class _ReportCollector(Collector):
    def __init__(self, report: Report) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        report, runs = self._report, self._report.runs.items()
        build = GaugeMetricFamily("averager_build_info", "The version of this peer.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build
        yield from _families(_SWARM, (), {(): report})
        yield from _families(_PEER, ("peer", "id"), {(peer.name, peer.id): peer for peer in report.peers})
        yield from _families(_RUN, ("run",), {(name,): run for name, run in runs})
        yield from _families(_TRAINER, ("run", "trainer"), {(name, t.name): t for name, r in runs for t in r.trainers})


def _families(
    measures: list[_Measure[Subject]], labels: tuple[str, ...], subjects: Mapping[tuple[str, ...], Subject]
) -> Iterator[Metric]:
    # A dict again, since two names may print alike and a series must not appear twice.
    by_labels = {tuple(map(printable, names)): subject for names, subject in subjects.items()}
    for measure in measures:
        kind = CounterMetricFamily if measure.name.endswith("_total") else GaugeMetricFamily
        family = kind(f"averager_{measure.name}", measure.help, labels=labels)
        for names, subject in by_labels.items():
            if (value := measure.read(subject)) is not None:
                family.add_metric(names, value)
        yield family
