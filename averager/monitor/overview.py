"""A report in words and tables, which the terminal and the dashboard both show. All its text is printable."""

import json
from dataclasses import dataclass

from averager.monitor.answers import Answer, answers_for, figure, main_metric
from averager.monitor.report import RunReport, StatusReport
from averager.monitor.tables import Section, tables_of_run, tables_of_swarm
from averager.text import count_of, printable, quoted


@dataclass(frozen=True)
class RunOverview:
    title: str
    answers: list[Answer]
    other_metrics: dict[str, str]  # than the one that the first answer has
    sections: list[Section]


@dataclass(frozen=True)
class Overview:
    headline: str
    has_leader: bool
    troubles: list[str]
    how_to_join: str
    runs: dict[str, RunOverview]  # those with trainers first
    sections: list[Section]


def overview_of(report: StatusReport, *, is_insecure: bool = False) -> Overview:
    address = next((peer.address for peer in report.peers if not peer.outbound_only), None) or "HOST:PORT"

    def how_to_join(run: str = "default") -> str:
        first = "" if run == "default" else f"{json.dumps(run, ensure_ascii=False)}, "
        return printable(f"Averager({first}join={json.dumps(address)}{', insecure=True' if is_insecure else ''})")

    runs = sorted((report.runs | report.ended_runs).items(), key=lambda item: not item[1].trainers)
    return Overview(
        headline=_headline(report),
        has_leader=report.leader is not None,
        troubles=[printable(trouble) for trouble in [*report.troubles, *_keeper_troubles(report)]],
        how_to_join=how_to_join(),
        runs={name: _run_overview(name, run, report, how_to_join(name)) for name, run in runs},
        sections=tables_of_swarm(report),
    )


def _run_overview(name: str, run: RunReport, report: StatusReport, how_to_join: str) -> RunOverview:
    others = {printable(key): figure(value) for key, value in run.metrics.items() if key != main_metric(run)}
    answers = answers_for(name, run, report, how_to_join)
    return RunOverview(f"Run {printable(name)}", answers, others, tables_of_run(run))


def _headline(report: StatusReport) -> str:
    leader = next((peer for peer in report.peers if peer.id == report.leader), None)
    if leader is None:
        return "No leader just now: this is only what one peer knows"
    members = f"{count_of(len(report.peers), 'peer')} and {count_of(len(report.trainers), 'trainer')}"
    return f"{members}, led by {printable(leader.name)} in term {report.term}"


def _keeper_troubles(report: StatusReport) -> list[str]:
    return [
        f"The keeper of run {quoted(name)} on {quoted(report.name_of(keeper.peer))} is stuck: {keeper.trouble}"
        for name, run in report.runs.items()
        for keeper in run.keepers
        if keeper.trouble
    ]
