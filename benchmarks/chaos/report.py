"""A storm's record, as Markdown."""

import itertools
import math
from statistics import median

from benchmarks.chaos.contributions import NAMES
from benchmarks.chaos.outcomes import Outcome
from benchmarks.chaos.storm import FAULT_EVERY_S, FAULT_LASTS_S, KINDS, LINK_MBIT, WITNESS, Fault, Record, Usage

_CALM_S = FAULT_EVERY_S - FAULT_LASTS_S
_SOON_S = 2.5  # Takes in the next call after one that the fault just missed.


def report(record: Record) -> str:
    heading = (
        f"{len(NAMES)} peers on {LINK_MBIT} Mbit/s links for {record.ended_at - record.started_at:.0f} s, "
        f"with {len(record.faults)} faults of {FAULT_LASTS_S} s, one every {FAULT_EVERY_S} s."
    )
    return "\n\n".join([heading, _summary(record), _recovery(record), _usage(record.usage), *_incidents(record)])


def _summary(record: Record) -> str:
    healthy, afflicted = [], []
    for call in record.outcomes:
        (afflicted if record.faults_on(call.name, call.started_at, call.ended_at) else healthy).append(not call.error)
    figures = {
        "Calls that succeeded on healthy trainers": _share(healthy),
        "Calls that succeeded on frozen or cut-off trainers, once they were back": _share(afflicted),
        "Wrong or differing results": len(record.violations),
        "Rounds that healthy trainers missed": _missed(record),
        "Rounds that only a cut-off trainer saw": _lone_rounds(record),
        "A call without a fault, median": _usual_seconds(record),
    }
    return "\n".join(f"- {what}: {figure}" for what, figure in figures.items())


def _share(successes: list[bool]) -> str:
    return f"{sum(successes)} of {len(successes)}" + (f" ({sum(successes) / len(successes):.2%})" if successes else "")


def _missed(record: Record) -> int:
    """A trainer hears of a miss with its next result, so it must have been back for a while before its last."""
    missed, last_ended_at = 0, {}
    for call in sorted(record.outcomes, key=lambda call: call.ended_at):
        since = last_ended_at.get((call.name, call.key), record.started_at)
        if not record.faults_on(call.name, since - _CALM_S, call.ended_at):
            missed += call.missed
        last_ended_at[call.name, call.key] = call.ended_at
    return missed


def _lone_rounds(record: Record) -> int:
    shared = {call.round for call in record.outcomes if not record.was_cut_off(call)}
    return len({call.round for call in record.outcomes if not call.error} - shared)


def _usual_seconds(record: Record) -> str:
    seconds: dict[str, list[float]] = {}
    for call in record.outcomes:
        if not any(fault.overlaps(call.started_at, call.ended_at) for fault in record.faults):
            seconds.setdefault(call.key, []).append(call.seconds)
    return ", ".join(f"{median(seconds[key]):.2f} s {key}" for key in sorted(seconds))


def _recovery(record: Record) -> str:
    lines = [
        "Seconds, as median / worst. A wait is the longest of any healthy trainer, and includes its round.",
        "",
        "| fault | victim | times | wait after it strikes | wait after it is lifted | until the victim counts again |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for kind, role in itertools.product(KINDS, ("leader", "follower")):
        if faults := [fault for fault in record.faults if (fault.kind, fault.role) == (kind, role)]:
            columns = zip(*(_timings(record, fault) for fault in faults), strict=True)
            cells = " | ".join(f"{median(column):.1f} / {max(column):.1f}" for column in columns)
            lines.append(f"| {kind} | {role} | {len(faults)} | {cells} |")
    return "\n".join(lines)


def _timings(record: Record, fault: Fault) -> tuple[float, float, float]:
    struck, healed = fault.struck_at, fault.healed_at
    others = [call for call in record.outcomes if call.name != fault.victim]
    back = (call.ended_at for call in others if call.ended_at > healed and fault.victim in call.trainers)
    return _longest_wait(others, struck), _longest_wait(others, healed), min(back, default=math.inf) - healed


def _longest_wait(calls: list[Outcome], moment: float) -> float:
    """The longest that a call took from a moment on, of those that were open then or began soon after."""
    affected = (call for call in calls if call.started_at < moment + _SOON_S and call.ended_at > moment)
    return max((call.ended_at - max(call.started_at, moment) for call in affected), default=0.0)


def _usage(usage: list[Usage]) -> str:
    moments = {"start": usage[0], "middle": usage[len(usage) // 2], "end": usage[-1]}
    rows = (f"| {moment} | {u.memory_bytes / 1e6:.0f} | {u.descriptors} |" for moment, u in moments.items())
    return "\n".join([f"| {WITNESS}, never restarted | resident MB | descriptors |", "|---|--:|--:|", *rows])


def _incidents(record: Record) -> list[str]:
    errors = [f"{call.name}: {call.error}" for call in record.outcomes if call.error]
    incidents = [*record.violations, *(f"a traceback in {log}" for log in record.crashes), *errors]
    return ["\n".join(f"- {incident}" for incident in incidents[:20])] if incidents else []
