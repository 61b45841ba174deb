"""A report in words and tables, which the terminal and the dashboard both show. All its text is printable."""

from dataclasses import dataclass

from averager.monitor.report import KeeperReport, PeerReport, RunReport, StatusReport, TrainerReport
from averager.text import count_of, duration, list_names, list_ranges, number, percent, printable, size

_UNKNOWN = "-"
_NOTABLE_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class Column:
    title: str
    explanation: str = ""
    numeric: bool = False


@dataclass(frozen=True)
class Cell:
    text: str
    tag: str = ""
    bar: float | None = None  # from 0 to 1
    alarming: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    summary: str
    columns: tuple[Column, ...]
    rows: list[list[Cell]]
    notes: list[str]


@dataclass(frozen=True)
class Overview:
    headline: str
    has_leader: bool
    troubles: list[str]
    sections: list[Section]


_TRAINER_COLUMNS = (
    Column("Trainer"),
    Column("Dtype", "Of its tensors"),
    Column("Codec", "How they travel"),
    Column("Step", "Its optimizer's swarm step", numeric=True),
    Column("Samples/s", "Its recent weight a second", numeric=True),
    Column("Sent", "All that has left its process", numeric=True),
    Column("Of fp32", "The size of its contributions, against dense float32", numeric=True),
    Column("Waiting", "The part of its recent time in which its training stood still for the swarm", numeric=True),
    Column("Awaited", "How long others have waited for it", numeric=True),
)
_KEEPER_COLUMNS = (
    Column("Keeper", "The peer that hosts it"),
    Column("Run"),
    Column("Saved", "The step that a restart would open at", numeric=True),
    Column("Behind", "Steps of the run that are not on its disk", numeric=True),
    Column("Disk", "The size of its files", numeric=True),
    Column("Restorable steps", "Those that a rollback can go to"),
)
_PEER_COLUMNS = (
    Column("Peer"),
    Column("Address"),
    Column("Trainers", "Those that it hosts"),
    Column("Mbit/s", "Its link's speed as measured in rounds, or else as declared", numeric=True),
    Column("Share", "The part of the tensors that it reduces", numeric=True),
)
_FAILURE_COLUMNS = (Column("Ago", numeric=True), Column("Reason"))


def overview_of(report: StatusReport) -> Overview:
    sections = [_run_section(name, run) for name, run in report.runs.items()]
    if report.keepers:
        sections.append(_keeper_section(report))
    sections.append(_peer_section(report))
    if report.failures:
        sections.append(_failure_section(report))
    troubles = [printable(trouble) for trouble in [*report.troubles, *_keeper_troubles(report)]]
    return Overview(_headline(report), report.leader is not None, troubles, sections)


def _headline(report: StatusReport) -> str:
    leader = next((peer for peer in report.peers if peer.id == report.leader), None)
    if leader is None:
        return "No leader just now: this is only what one peer knows"
    members = f"{count_of(len(report.peers), 'peer')} and {count_of(len(report.trainers), 'trainer')}"
    return f"{members}, led by {printable(leader.name)} in term {report.term}"


def _run_section(name: str, run: RunReport) -> Section:
    rows = [_trainer_row(trainer, run) for trainer in run.trainers]
    return Section(f"Run {printable(name)}", _run_summary(run), _TRAINER_COLUMNS, rows, _waits(run) + _clippings(run))


def _run_summary(run: RunReport) -> str:
    kept = f"kept at step {run.kept_step:,}" if run.kept_step else "nothing kept yet"
    if not run.trainers:
        return f"{kept}, no trainers now"
    facts = [f"{count_of(len(run.trainers), 'trainer')} (needs {run.min_trainers})", count_of(run.rounds, "round")]
    if run.last_round_seconds is not None:
        facts.append(f"the last in {duration(run.last_round_seconds)}")
    if run.keepers:
        facts.append(kept)
    return ", ".join(facts)


def _trainer_row(trainer: TrainerReport, run: RunReport) -> list[Cell]:
    tags = _tags(invited=trainer.invite, paused=trainer.paused, clipped=trainer.clipped)
    return [
        Cell(printable(trainer.name), tag=tags),
        Cell(", ".join(trainer.dtypes) or _UNKNOWN),
        Cell(printable(trainer.compression or _UNKNOWN)),
        Cell(_UNKNOWN if trainer.step is None else f"{trainer.step:,}"),
        Cell(number(trainer.samples_per_second)),
        Cell(size(trainer.bytes_sent)),
        _fraction(trainer.encoded_bytes, trainer.fp32_bytes),
        Cell(_UNKNOWN) if trainer.waiting_share is None else _fraction(trainer.waiting_share, 1.0),
        _awaited(trainer.awaited_seconds, sum(other.awaited_seconds for other in run.trainers)),
    ]


def _tags(**applies: object) -> str:
    return ", ".join(tag for tag, value in applies.items() if value)


def _fraction(part: float, whole: float) -> Cell:
    return Cell(percent(part / whole), bar=min(part / whole, 1.0)) if whole else Cell(_UNKNOWN)


def _awaited(seconds: float, run_seconds: float) -> Cell:
    """Marks the trainer that causes most of a run's waiting."""
    part = seconds / run_seconds if run_seconds else 0.0
    return Cell(duration(seconds), bar=part, alarming=part > 2 / 3 and seconds >= _NOTABLE_WAIT_SECONDS)


def _waits(run: RunReport) -> list[str]:
    waiters: dict[tuple[str, str], list[str]] = {}
    for trainer in run.trainers:
        for key, reason in trainer.waiting.items():
            waiters.setdefault((key, reason), []).append(trainer.name)
    return [
        f"{list_names(names)}{f' on key {key!r}' if key else ''}: {printable(reason)}"
        for (key, reason), names in waiters.items()
    ]


def _clippings(run: RunReport) -> list[str]:
    clipped = (trainer for trainer in run.trainers if trainer.clipped_rounds)
    return [f"{trainer.name!r} was clipped in {count_of(trainer.clipped_rounds, 'round')}" for trainer in clipped]


def _keeper_section(report: StatusReport) -> Section:
    stuck = sum(keeper.trouble is not None for keeper in report.keepers)
    summary = f"{stuck} of {len(report.keepers)} stuck" if stuck else "none stuck"
    rows = [_keeper_row(keeper, name, report) for name, run in report.runs.items() for keeper in run.keepers]
    return Section("Keepers", summary, _KEEPER_COLUMNS, rows, [])


def _keeper_row(keeper: KeeperReport, run_name: str, report: StatusReport) -> list[Cell]:
    is_stuck = keeper.trouble is not None
    return [
        Cell(printable(report.name_of(keeper.peer)), tag=_tags(stuck=is_stuck), alarming=is_stuck),
        Cell(printable(run_name)),
        Cell(f"{keeper.saved_step:,}" if keeper.saved_step else _UNKNOWN),
        Cell(f"{report.runs[run_name].steps_behind(keeper):,}"),
        Cell(size(keeper.disk_bytes)),
        Cell(list_ranges((steps.first, steps.last) for steps in keeper.restorable) or _UNKNOWN),
    ]


def _keeper_troubles(report: StatusReport) -> list[str]:
    return [
        f"The keeper of run {name!r} on {report.name_of(keeper.peer)!r} is stuck: {keeper.trouble}"
        for name, run in report.runs.items()
        for keeper in run.keepers
        if keeper.trouble
    ]


def _peer_section(report: StatusReport) -> Section:
    reachable = sum(not peer.outbound_only for peer in report.peers)
    notes = [
        f"{peer.name!r} is outbound-only: {printable(peer.unreachable_reason)}"
        for peer in report.peers
        if peer.unreachable_reason
    ]
    rows = [_peer_row(peer, report) for peer in report.peers]
    return Section("Peers", f"{reachable} of {len(report.peers)} reachable", _PEER_COLUMNS, rows, notes)


def _peer_row(peer: PeerReport, report: StatusReport) -> list[Cell]:
    hosted = ", ".join(trainer.name for trainer in report.trainers if trainer.peer == peer.id)
    return [
        Cell(printable(peer.name), tag=_tags(invited=peer.invite, leader=peer.id == report.leader)),
        Cell(printable(peer.address or "none"), tag="outbound-only" if peer.outbound_only else ""),
        Cell(printable(hosted or _UNKNOWN)),
        _link(peer),
        _fraction(peer.share, 1.0),
    ]


def _link(peer: PeerReport) -> Cell:
    if peer.measured_mbps:
        return Cell(number(peer.measured_mbps), tag="saturated" if peer.saturated else "")
    return Cell(number(peer.declared_mbps), tag="declared") if peer.declared_mbps else Cell(_UNKNOWN)


def _failure_section(report: StatusReport) -> Section:
    rows = [[Cell(duration(round(f.age_seconds))), Cell(printable(f.reason))] for f in reversed(report.failures)]
    return Section("Recent failures", "the latest first", _FAILURE_COLUMNS, rows, [])
