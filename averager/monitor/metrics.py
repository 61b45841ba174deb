"""A report in Prometheus's text format. The names and labels are public, as docs/monitoring.md lists them."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from averager import __version__
from averager.monitor.report import KeeperReport, PeerReport, RunReport, StatusReport, TrainerReport
from averager.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Subject = TypeVar("Subject")
# A name, its help, and how to read it. A counter's name ends in _total, and None leaves a sample out.
_Measure = tuple[str, str, Callable[[Subject], float | None]]


class _KeeperInRun(NamedTuple):
    keeper: KeeperReport
    run: RunReport


_SWARM: list[_Measure[StatusReport]] = [
    ("has_leader", "1 while this peer has a leader.", lambda r: r.leader is not None),
    ("is_leader", "1 while this peer leads.", lambda r: r.leader == r.asked),
    ("term", "Rises with each new leader.", lambda r: r.term),
    ("peers", "Peers in the swarm.", lambda r: len(r.peers)),
    ("troubles", "Things wrong with this peer's connections.", lambda r: len(r.troubles)),
    (
        "last_failure_age_seconds",
        "Time since the latest recent failure.",
        lambda r: r.failures[-1].age_seconds if r.failures else None,
    ),
]
_PEER: list[_Measure[PeerReport]] = [
    ("peer_outbound_only", "1 if nobody can dial it.", lambda p: p.outbound_only),
    (
        "peer_link_bytes_per_second",
        "What its link has carried in recent rounds, each way.",
        lambda p: p.measured_mbps and p.measured_mbps * 1e6 / 8,
    ),
    ("peer_share_ratio", "The part of the tensors that it reduces.", lambda p: p.share),
]
_RUN: list[_Measure[RunReport]] = [
    ("run_step", "The step that it has come to.", lambda r: r.step),
    ("run_samples", "The samples in those steps.", lambda r: r.samples),
    ("run_samples_per_second", "Its trainers' recent weight a second.", lambda r: r.samples_per_second),
    ("run_idle_seconds", "Time since its last step or round.", lambda r: r.idle_seconds),
    ("run_stalled", "1 while it has trainers, and stands still against its organiser's will.", lambda r: r.stalled),
    ("run_paused", "1 while its organiser has paused it.", lambda r: r.state == "paused"),
    ("run_stopped", "1 while its organiser has stopped it.", lambda r: r.state == "stopped"),
    ("run_lr_scale", "What its organiser has multiplied the learning rate by.", lambda r: r.lr_scale),
    ("run_lost_trainers", "Trainers that have lately gone without leaving.", lambda r: len(r.lost)),
    ("run_trainers", "Trainers in the run.", lambda r: len(r.trainers)),
    ("run_min_trainers", "The fewest that a round needs.", lambda r: r.min_trainers),
    ("run_rounds_total", "Rounds committed under this leader.", lambda r: r.rounds),
    ("run_last_round_seconds", "From the last round's plan to its commit.", lambda r: r.last_round_seconds),
]
_METRIC: list[_Measure[float]] = [("run_metric", "The mean of what trainers logged for the last step.", float)]
_CREDIT: list[_Measure[int]] = [("run_credited_samples_total", "Samples that steps have counted for a name.", int)]
_TRAINER: list[_Measure[TrainerReport]] = [
    ("trainer_paused", "1 while rounds do not wait for it.", lambda t: t.paused),
    ("trainer_step", "Its optimizer's swarm step.", lambda t: t.step),
    ("trainer_samples_per_second", "Its recent weight a second.", lambda t: t.samples_per_second),
    ("trainer_rounds_total", "Rounds that it has received.", lambda t: t.rounds),
    ("trainer_awaited_seconds_total", "Time that others waited for it.", lambda t: t.awaited_seconds),
    ("trainer_clipped_rounds_total", "Rounds that capped its norm or weight.", lambda t: t.clipped_rounds),
    ("trainer_sent_bytes_total", "What has left its process.", lambda t: t.bytes_sent),
    ("trainer_encoded_bytes_total", "Size of its contributions in its codec.", lambda t: t.encoded_bytes),
    ("trainer_fp32_bytes_total", "Their size as dense float32.", lambda t: t.fp32_bytes),
    ("trainer_communication_seconds_total", "Time inside rounds.", lambda t: t.communication_seconds),
    ("trainer_compute_seconds_total", "Time between rounds.", lambda t: t.compute_seconds),
    ("trainer_waiting_share", "The part of its recent time spent waiting for the swarm.", lambda t: t.waiting_share),
]
_KEEPER: list[_Measure[_KeeperInRun]] = [
    ("keeper_saved_step", "The step that a restart would open at.", lambda k: k.keeper.saved_step),
    ("keeper_steps_behind", "Steps of the run that are not on its disk.", lambda k: k.run.steps_behind(k.keeper)),
    ("keeper_disk_bytes", "The size of its files.", lambda k: k.keeper.disk_bytes),
    ("keeper_stuck", "1 while it reports a trouble.", lambda k: k.keeper.trouble is not None),
]


def exposition(report: StatusReport) -> bytes:
    return generate_latest(_ReportCollector(report))


class _ReportCollector(Collector):
    def __init__(self, report: StatusReport) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        report, runs = self._report, self._report.runs.items()
        build = GaugeMetricFamily("averager_build_info", "The version of this peer.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build
        yield from _families(_SWARM, (), {(): report})
        yield from _families(_PEER, ("peer", "id"), {(peer.name, peer.id): peer for peer in report.peers})
        yield from _families(_RUN, ("run",), {(name,): run for name, run in runs})
        yield from _families(_METRIC, ("run", "metric"), {(n, k): v for n, r in runs for k, v in r.metrics.items()})
        yield from _families(_CREDIT, ("run", "name"), {(n, k): v for n, r in runs for k, v in r.credits.items()})
        yield from _families(_TRAINER, ("run", "trainer"), {(name, t.name): t for name, r in runs for t in r.trainers})
        yield from _families(
            _KEEPER,
            ("run", "peer", "id"),
            {(name, report.name_of(k.peer), k.peer): _KeeperInRun(k, run) for name, run in runs for k in run.keepers},
        )


def _families(
    measures: list[_Measure[Subject]], labels: tuple[str, ...], subjects: Mapping[tuple[str, ...], Subject]
) -> Iterator[Metric]:
    # A dict again, since two names may print alike and a series must not appear twice.
    by_labels = {tuple(map(printable, names)): subject for names, subject in subjects.items()}
    for name, help, read in measures:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"averager_{name}", help, labels=labels)
        for names, subject in by_labels.items():
            if (value := read(subject)) is not None:
                family.add_metric(names, value)
        yield family
