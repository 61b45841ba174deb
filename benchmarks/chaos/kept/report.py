"""A kept run's record, as Markdown."""

import itertools
from statistics import median

from benchmarks.chaos.kept.record import Fault, Record
from benchmarks.chaos.kept.storm import FAULT_LASTS_S, KINDS
from benchmarks.chaos.kept.swarm import KEEPERS, TRAINERS
from benchmarks.chaos.storm import LINK_MBIT


def report(record: Record) -> str:
    heading = (
        f"{len(KEEPERS)} keepers and {len(TRAINERS)} trainers on {LINK_MBIT} Mbit/s links for {record.seconds:.0f} s, "
        f"with {len(record.faults)} faults of {FAULT_LASTS_S} s."
    )
    incidents = [*(f"a traceback in {log}" for log in record.crashes), *record.violations]
    listed = "\n".join(f"- {incident}" for incident in incidents[:20])
    return "\n\n".join(filter(None, [heading, _summary(record), _recovery(record), listed]))


def _summary(record: Record) -> str:
    lost = [max(record.last_step_before(fault.healed_at) - fault.saved_step, 0) for fault in record.blackouts]
    figures = {
        "Steps of the run": max(seen.step for seen in record.sightings),
        "States that were checked": len(record.sightings),
        "Broken guarantees": len(record.violations),
        "Times that every trainer was dead": len(lost),
        "Steps that no keeper had saved then, in all and at most": f"{sum(lost)}, {max(lost, default=0)}",
    }
    return "\n".join(f"- {what}: {figure}" for what, figure in figures.items())


def _recovery(record: Record) -> str:
    lines = [
        "Seconds, as median / worst.",
        "",
        "| fault | times | longest pause of the run | from its end until all step and save again |",
        "|---|--:|--:|--:|",
    ]
    for kind in KINDS:
        if faults := [fault for fault in record.faults if fault.kind == kind]:
            pauses = [_longest_pause(record, fault) for fault in faults]
            recoveries = [fault.recovered_at - fault.healed_at for fault in faults]
            cells = " | ".join(f"{median(column):.1f} / {max(column):.1f}" for column in (pauses, recoveries))
            lines.append(f"| {kind} | {len(faults)} | {cells} |")
    return "\n".join(lines)


def _longest_pause(record: Record, fault: Fault) -> float:
    moments = [seen.at for seen in record.sightings if fault.struck_at < seen.at < fault.recovered_at]
    return max((after - before for before, after in itertools.pairwise([fault.struck_at, *moments])), default=0.0)
