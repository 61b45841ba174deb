"""A report's tables. All their text is printable."""

from dataclasses import dataclass

from averager.monitor.answers import most_awaited
from averager.monitor.report import KeeperReport, LostReport, PeerReport, RunReport, StatusReport, TrainerReport
from averager.text import count_of, duration, list_names, list_ranges, number, percent, printable, quoted, size

_UNKNOWN = "-"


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


_TRAINER_COLUMNS = (
    Column("Trainer"),
    Column("Step", "Its optimizer's swarm step", numeric=True),
    Column("Samples/s", "Its recent weight a second", numeric=True),
    Column("Waiting", "The part of its recent time in which its training stood still for the swarm", numeric=True),
    Column("Awaited", "How long others have lately waited for it", numeric=True),
    Column("Dtype", "Of its tensors"),
    Column("Codec", "How they travel"),
    Column("Sent", "All that has left its process", numeric=True),
    Column("Of fp32", "The size of its contributions, against that in the codec fp32", numeric=True),
)
_CREDIT_COLUMNS = (
    Column("Name", "Of an invite, or else of a trainer"),
    Column("Samples", "Those that the run's steps have counted", numeric=True),
    Column("Part", "Of all samples", numeric=True),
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


def tables_of_run(run: RunReport) -> list[Section]:
    return [_trainer_section(run), _credit_section(run)]


def tables_of_swarm(report: StatusReport) -> list[Section]:
    keepers = [_keeper_section(report)] if report.keepers else []
    return [*keepers, _peer_section(report), *([_failure_section(report)] if report.failures else [])]


def _trainer_section(run: RunReport) -> Section:
    slow, awaited_seconds = most_awaited(run), sum(trainer.recently_awaited_seconds for trainer in run.trainers)
    rows = [_trainer_row(trainer, awaited_seconds, is_slow=trainer is slow) for trainer in run.trainers]
    rows += map(_lost_row, run.lost)
    return Section("Trainers", _trainer_summary(run), _TRAINER_COLUMNS, rows, _waits(run) + _clippings(run))


def _trainer_summary(run: RunReport) -> str:
    if not run.trainers:
        return "none"
    rounds = count_of(run.rounds, "round")
    last = "" if run.last_round_seconds is None else f", the last in {duration(run.last_round_seconds)}"
    return f"{len(run.trainers):,} (needs {run.min_trainers:,}), {rounds} under this leader{last}"


def _trainer_row(trainer: TrainerReport, all_awaited_seconds: float, *, is_slow: bool) -> list[Cell]:
    tags = _tags(invited=trainer.invite, paused=trainer.paused, clipped=trainer.clipped)
    awaited = trainer.recently_awaited_seconds
    return [
        Cell(printable(trainer.name), tag=tags),
        Cell(_UNKNOWN if trainer.step is None else f"{trainer.step:,}"),
        Cell(number(trainer.samples_per_second)),
        Cell(_UNKNOWN) if trainer.waiting_share is None else _fraction(trainer.waiting_share, 1.0),
        Cell(duration(round(awaited, 1)), bar=awaited / max(all_awaited_seconds, 1.0), alarming=is_slow),
        Cell(", ".join(trainer.dtypes) or _UNKNOWN),
        Cell(printable(trainer.compression or _UNKNOWN)),
        Cell(size(trainer.bytes_sent)),
        _fraction(trainer.encoded_bytes, trainer.fp32_bytes),
    ]


def _lost_row(lost: LostReport) -> list[Cell]:
    name = Cell(printable(lost.name), tag=f"lost {duration(round(lost.age_seconds))} ago", alarming=True)
    return [name, *(Cell(_UNKNOWN) for _ in _TRAINER_COLUMNS[1:])]


def _credit_section(run: RunReport) -> Section:
    total = sum(run.credits.values())
    rows = [[Cell(printable(name)), Cell(f"{own:,}"), _fraction(own, total)] for name, own in run.credits.items()]
    summary = "samples, self-reported" if rows else "none yet"
    return Section("Credits", summary, _CREDIT_COLUMNS, rows, [])


def _tags(**applies: object) -> str:
    return ", ".join(tag for tag, value in applies.items() if value)


def _fraction(part: float, whole: float) -> Cell:
    return Cell(percent(part / whole), bar=min(part / whole, 1.0)) if whole else Cell(_UNKNOWN)


def _waits(run: RunReport) -> list[str]:
    waiters: dict[tuple[str, str], list[str]] = {}
    for trainer in run.trainers:
        for key, reason in trainer.waiting.items():
            waiters.setdefault((key, reason), []).append(trainer.name)
    return [
        f"{list_names(names)}{f' on key {quoted(key)}' if key else ''}: {printable(reason)}"
        for (key, reason), names in waiters.items()
    ]


def _clippings(run: RunReport) -> list[str]:
    clipped = (trainer for trainer in run.trainers if trainer.clipped_rounds)
    return [f"{quoted(trainer.name)} was clipped in {count_of(trainer.clipped_rounds, 'round')}" for trainer in clipped]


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


def _peer_section(report: StatusReport) -> Section:
    reachable = sum(not peer.outbound_only for peer in report.peers)
    notes = [
        f"{quoted(peer.name)} is outbound-only: {printable(peer.unreachable_reason)}"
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
