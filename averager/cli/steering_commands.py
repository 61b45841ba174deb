"""`averager run pause`, `resume`, `stop` and `lr-scale`."""

import asyncio
import copy
import time

from averager.cli.directing import Director, era_after, last_directive
from averager.cli.runs import members_of, require_leader, require_run
from averager.cli.spreading import require_saved
from averager.config.address import Address
from averager.errors import PeerError
from averager.monitor.report import STATES
from averager.tasks import new_event_loop
from averager.text import list_names, quoted
from averager.wire import pb
from averager.wire.features import CONTROLS, lack_of

_SETTLING_SECONDS = 600.0  # a step of a large model on a home link
_POLL_SECONDS = 0.1


def steer(address: Address, run: str, secret: str | None, state: str = "", factor: float = 0) -> None:
    """Changes a run's state or its factor, and leaves the other as it is."""
    director = Director.with_secret(str(address), secret, "steer a run")
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_steer(director, run, state, factor))


async def _steer(director: Director, run: str, state: str, factor: float) -> None:
    require_leader(status := await director.status())
    if reason := lack_of({CONTROLS}, status.roster.leadership.leader):
        raise PeerError(reason)
    if not (earlier := last_directive(status, run, with_controls=True)).run:  # a stopped run may have nobody left
        require_run(status, run)
    controls = copy.copy(earlier.controls)
    if state:
        controls.state = next(number for number, name in STATES.items() if name == state)
    if factor:
        controls.lr_scale = 0 if factor == 1 else factor
    directive = pb.Directive(run=run, era=era_after(earlier.era), controls=controls)
    taken = await director.give(directive, status)
    print(_outcome(run, controls, await _step_once_in_force(director, directive)))
    unable = [line.trainer.name for line in members_of(status, run).trainers if _cannot_scale(line.trainer)]
    if controls.lr_scale and unable:
        print(f"Refused until upgraded, since that release cannot scale its learning rate: {list_names(unable)}.")
    require_saved("change", taken)


async def _step_once_in_force(director: Director, directive: pb.Directive) -> int:
    """A run that is to halt first ends the round that it has begun."""
    deadline, is_to_halt = time.monotonic() + _SETTLING_SECONDS, directive.controls.state != pb.RUN_STATE_RUNNING
    while time.monotonic() < deadline:
        status = await director.status()
        run = next((run for run in (*status.runs, *status.ended_runs) if run.name == directive.run), pb.RunStatus())
        is_known = last_directive(status, directive.run, with_controls=True).era >= directive.era
        if is_known and status.roster.HasField("leadership") and not (is_to_halt and run.is_busy):
            return run.head.step
        await asyncio.sleep(_POLL_SECONDS)
    raise PeerError("The swarm has taken it, and it holds from the next round on. The present one is still under way.")


def _outcome(run: str, controls: pb.Controls, step: int) -> str:
    at_step = f" at step {step:,}" if step else ""
    scaled = f", with its learning rate multiplied by {controls.lr_scale:g}" if controls.lr_scale else ""
    return f"Run {quoted(run)} is {STATES.get(controls.state, 'paused')}{at_step}{scaled}."


def _cannot_scale(trainer: pb.Trainer) -> bool:
    return bool(trainer.training.lineage) and CONTROLS not in trainer.features
