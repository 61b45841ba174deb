"""What an organiser's controls mean for a run's trainers. Only the leader plans, so they act at one step for all."""

from averager.swarm.membership.runs import Run
from averager.text import quoted
from averager.wire import pb
from averager.wire.features import CONTROLS


def steer(run: Run, controls: pb.Controls) -> None:
    """After the head statuses are written. A trainer that is behind catches up first, so that all end at one step."""
    run.controls = controls
    has_stopped = controls.state == pb.RUN_STATE_STOPPED and not run.is_busy
    for entry in run.entries:
        status = entry.standing.tally
        if controls.state == pb.RUN_STATE_PAUSED:
            entry.standing.deserted_by = ""  # whoever leaves during a pause does not end the run for the others
        if controls.state == pb.RUN_STATE_RUNNING and controls.lr_scale and CONTROLS not in entry.trainer.features:
            entry.step_refusal = pb.Refusal(fault=pb.FAULT_PEER, reason=_cannot_scale(run, entry.name))
            if not entry.trainer.paused:
                status.ClearField("donors")  # or it would fetch snapshots for ever, and never come to offer
        if has_stopped and entry.at_head:
            status.stop = stop_reason(run)
            entry.step_refusal = pb.Refusal(fault=pb.FAULT_RUN_ENDED, reason=status.stop)
        elif status.stop:
            status.stop = ""


def stop_reason(run: Run) -> str:
    return f"Run {quoted(run.name)} has been stopped by its organiser{_at_step(run)}."


def why_halted(run: Run) -> str:
    """Empty while it has rounds."""
    if run.controls.state == pb.RUN_STATE_RUNNING:
        return ""
    how = "stopped" if run.controls.state == pb.RUN_STATE_STOPPED else "paused"
    return f"the organiser has {how} run {quoted(run.name)}{_at_step(run)}"


def _at_step(run: Run) -> str:
    return f" at step {run.head.step:,}" if run.head.step else ""


def _cannot_scale(run: Run, trainer: str) -> str:
    return (
        f"The organiser has scaled the learning rate of run {quoted(run.name)} by {run.controls.lr_scale:g}. That "
        f"needs the feature {CONTROLS!r}, which trainer {quoted(trainer)} lacks. Upgrade Averager there."
    )
