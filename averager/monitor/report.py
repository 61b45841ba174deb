"""A status as plain values.

These fields are public, as docs/monitoring.md lists them. More may come; none may go or change its meaning.
"""

import dataclasses
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from averager.errors import ProtocolError
from averager.identity import invite_of
from averager.wire import pb
from averager.wire.checks import read_directive
from averager.wire.greetings import is_dialable
from averager.wire.metrics import means_of

VERSION = 1
STATES = {pb.RUN_STATE_RUNNING: "running", pb.RUN_STATE_PAUSED: "paused", pb.RUN_STATE_STOPPED: "stopped"}
_LARGEST_AMOUNT = 1e30  # so that sums stay finite too
_DTYPE_NAMES = {number: name.removeprefix("DTYPE_").lower() for name, number in pb.Dtype.items()}


@dataclass(frozen=True)
class PeerReport:
    id: str
    name: str
    invite: str | None
    address: str | None
    standalone: bool
    outbound_only: bool
    unreachable_reason: str | None
    declared_mbps: float | None
    measured_mbps: float | None
    saturated: bool
    share: float


@dataclass(frozen=True)
class TrainerReport:
    name: str
    invite: str | None
    peer: str
    paused: bool
    waiting: dict[str, str]
    dtypes: list[str]
    compression: str | None
    step: int | None
    rounds: int
    samples_per_second: float
    awaited_seconds: float
    recently_awaited_seconds: float
    clipped: bool
    clipped_rounds: int
    bytes_sent: int
    encoded_bytes: int
    fp32_bytes: int
    communication_seconds: float
    compute_seconds: float
    waiting_share: float | None


@dataclass(frozen=True)
class StepRange:
    first: int
    last: int


@dataclass(frozen=True)
class KeeperReport:
    peer: str
    step: int
    saved_step: int
    at_head: bool
    restorable: list[StepRange]
    disk_bytes: int
    trouble: str | None


@dataclass(frozen=True)
class CurveReport:
    steps: list[int]
    means: list[float]


@dataclass(frozen=True)
class LostReport:
    name: str
    age_seconds: float


@dataclass(frozen=True)
class RunReport:
    state: str
    stalled: bool
    step: int
    samples: int
    idle_seconds: float | None
    lr_scale: float
    metrics: dict[str, float]
    curves: dict[str, CurveReport]
    credits: dict[str, int]
    min_trainers: int
    rounds: int
    last_round_seconds: float | None
    trainers: list[TrainerReport]
    lost: list[LostReport]
    keepers: list[KeeperReport]

    @property
    def samples_per_second(self) -> float:
        return sum(trainer.samples_per_second for trainer in self.trainers if not trainer.paused)

    @property
    def kept_step(self) -> int:
        """The step that the run would go on from if every trainer left, or 0."""
        at_head = [keeper for keeper in self.keepers if keeper.at_head]
        return max((keeper.saved_step for keeper in at_head or self.keepers), default=0)

    def steps_behind(self, keeper: KeeperReport) -> int:
        """How many of the run's steps are not on that keeper's disk."""
        # The highest step need not be the head's: a rollback leaves some members beyond it for a while.
        at_head = [other.step for other in self.keepers if other.at_head]
        head = max(at_head or [*(other.step for other in self.keepers), *(t.step or 0 for t in self.trainers)])
        return max(head - keeper.saved_step, 0)


@dataclass(frozen=True)
class FailureReport:
    age_seconds: float
    reason: str


@dataclass(frozen=True)
class StatusReport:
    version: int
    asked: str
    leader: str | None
    term: int | None
    peers: list[PeerReport]
    runs: dict[str, RunReport]
    ended_runs: dict[str, RunReport]
    failures: list[FailureReport]
    troubles: list[str]

    @property
    def trainers(self) -> list[TrainerReport]:
        return [trainer for run in self.runs.values() for trainer in run.trainers]

    @property
    def keepers(self) -> list[KeeperReport]:
        return [keeper for run in self.runs.values() for keeper in run.keepers]

    def name_of(self, peer_id: str) -> str:
        return next((peer.name for peer in self.peers if peer.id == peer_id), peer_id)

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def read_status(status: pb.Status) -> StatusReport:
    leadership = status.roster.leadership
    links = {link.id: link for link in status.peers}
    run_names = sorted({line.trainer.run for line in status.trainers} | {line.keeper.run for line in status.keepers})
    summaries, controls = {run.name: run for run in status.runs}, _controls_by_run(status)
    return StatusReport(
        version=VERSION,
        asked=status.asked,
        leader=leadership.leader.id or None,
        term=leadership.term if leadership.leader.id else None,
        peers=[_peer(info, links.get(info.id, pb.PeerStatus())) for info in status.roster.peers],
        runs={name: _run(summaries.get(name, pb.RunStatus(name=name)), controls[name], status) for name in run_names},
        ended_runs={run.name: _run(run, controls[run.name], status) for run in status.ended_runs},
        failures=[FailureReport(_amount(failure.age_seconds), failure.reason) for failure in status.failures],
        troubles=list(status.troubles),
    )


def _controls_by_run(status: pb.Status) -> dict[str, pb.Controls]:
    controls = defaultdict[str, pb.Controls](pb.Controls)
    for signed in status.roster.directives:
        with suppress(ProtocolError):  # a broken leader must not take down the peer that shows its status
            if (directive := read_directive(signed)).HasField("controls"):
                controls[directive.run] = directive.controls
    return controls


def _peer(info: pb.PeerInfo, link: pb.PeerStatus) -> PeerReport:
    return PeerReport(
        id=info.id,
        name=info.name,
        invite=invite_of(info.id) or None,
        address=info.address or None,
        standalone=info.standalone,
        outbound_only=not is_dialable(info),
        unreachable_reason=info.unreachable_reason or None,
        declared_mbps=_amount(info.bandwidth_mbps) or None,
        measured_mbps=_amount(link.measured_mbps) or None,
        saturated=link.saturated,
        share=_amount(link.share),
    )


def _run(run: pb.RunStatus, controls: pb.Controls, status: pb.Status) -> RunReport:
    lines, chronicle = [line for line in status.trainers if line.trainer.run == run.name], run.chronicle
    keepers = [_keeper(line) for line in status.keepers if line.keeper.run == run.name]
    min_trainers = run.min_trainers or max((line.trainer.min_trainers for line in lines), default=0)
    is_running, has_moved = controls.state == pb.RUN_STATE_RUNNING, bool(run.rounds or run.HasField("idle_seconds"))
    is_stalled = is_running and has_moved and bool(lines) and (run.is_overdue or len(lines) < min_trainers)
    histories = [run.head] if run.HasField("head") else [line.trainer.training.history for line in lines]
    head = max(histories, key=lambda history: history.samples, default=pb.History())
    return RunReport(
        state=STATES.get(controls.state, "paused"),
        stalled=is_stalled,
        step=head.step,
        samples=head.samples,
        idle_seconds=_amount(run.idle_seconds) if run.HasField("idle_seconds") else None,
        lr_scale=controls.lr_scale or 1.0,
        metrics=means_of(chronicle.metrics),
        curves={curve.name: _curve(curve) for curve in chronicle.curves},
        credits=dict(sorted(chronicle.credits.items(), key=lambda credit: (-credit[1], credit[0]))),
        min_trainers=min_trainers,
        rounds=run.rounds,
        last_round_seconds=_amount(run.last_round_seconds) if run.rounds else None,
        trainers=[_trainer(line, is_counted=is_running and not (is_stalled or line.is_idle)) for line in lines],
        lost=[LostReport(lost.name, _amount(lost.age_seconds)) for lost in run.lost],
        keepers=keepers,
    )


def _curve(curve: pb.Curve) -> CurveReport:
    points = [(step, mean) for step, mean in zip(curve.steps, curve.means, strict=False) if math.isfinite(mean)]
    return CurveReport([step for step, _ in points], [float(f"{mean:.7g}") for _, mean in points])


def _trainer(line: pb.TrainerStatus, *, is_counted: bool) -> TrainerReport:
    """A trainer states its rate only after each round, so that stays as it was when rounds stop counting it."""
    awaited = line.recently_awaited_seconds if line.HasField("recently_awaited_seconds") else line.awaited_seconds
    activity = line.trainer.activity
    return TrainerReport(
        name=line.trainer.name,
        invite=invite_of(line.trainer.id) or None,
        peer=line.peer,
        paused=line.trainer.paused,
        waiting={waiting.key: waiting.reason for waiting in line.waiting},
        dtypes=[_DTYPE_NAMES.get(dtype, "unknown") for dtype in activity.source_dtypes],
        compression=activity.compression or None,
        step=activity.step if activity.HasField("step") else None,
        rounds=activity.rounds,
        samples_per_second=_amount(activity.samples_per_second) if is_counted else 0.0,
        awaited_seconds=_amount(line.awaited_seconds),
        recently_awaited_seconds=_amount(awaited),
        clipped=line.clipped,
        clipped_rounds=line.clipped_rounds,
        bytes_sent=activity.bytes_sent,
        encoded_bytes=activity.encoded_bytes,
        fp32_bytes=activity.fp32_bytes,
        communication_seconds=_amount(activity.communication_seconds),
        compute_seconds=_amount(activity.compute_seconds),
        waiting_share=_waiting_share(activity),
    )


def _waiting_share(activity: pb.Activity) -> float | None:
    """The first release states none. Its trainers wait for most of the time that they spend in rounds."""
    if activity.HasField("waiting_share"):
        return min(_amount(activity.waiting_share), 1.0)
    in_rounds, between = _amount(activity.communication_seconds), _amount(activity.compute_seconds)
    return in_rounds / (in_rounds + between) if between else None


def _keeper(line: pb.KeeperStatus) -> KeeperReport:
    return KeeperReport(
        peer=line.peer,
        step=line.keeper.history.step,
        saved_step=line.keeper.saved_step,
        at_head=line.at_head,
        restorable=[StepRange(steps.first, steps.last) for steps in line.keeper.restorable],
        disk_bytes=line.keeper.disk_bytes,
        trouble=line.keeper.trouble or None,
    )


def _amount(number: float) -> float:
    """Other machines report these, and a single NaN would make the whole JSON unreadable."""
    return number if 0 < number < _LARGEST_AMOUNT else 0.0
