"""`averager run reset` and `averager run rollback`."""

import asyncio
import itertools
import time
from contextlib import suppress

from averager import limits
from averager.cli.asking import ask
from averager.cli.directing import Director, era_after, last_directive
from averager.cli.runs import members_of, require_run
from averager.cli.spreading import require_saved
from averager.config.address import Address
from averager.errors import ConfigError, PeerError, ProtocolError
from averager.identity import invite_of
from averager.replica.answers import checking
from averager.replica.histories import history_from_tree
from averager.tasks import new_event_loop
from averager.text import list_ranges, quoted
from averager.wire import pb
from averager.wire.features import KEEPER, lack_of

_RESTORING_SECONDS = 120.0  # a keeper first finishes its chore, and checks the files that it goes back to
_POLL_SECONDS = 0.1


def go_back(address: Address, run: str, step: int | None, secret: str | None) -> None:
    """Rolls a run back to a step or, without one, resets it."""
    director = Director.with_secret(str(address), secret, "reset a run or roll it back")
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_go_back(director, run, step))


async def _go_back(director: Director, run: str, step: int | None) -> None:
    require_run(status := await director.status(), run)
    if reason := lack_of({KEEPER}, status.roster.leadership.leader):
        raise PeerError(reason)
    directive, steered = _directive_for(status, run, step), last_directive(status, run, with_controls=True)
    if step is not None:
        directive.rollback_id = await _id_at(step, director, status, run)
    taken = await director.give(directive, status)
    await _wait_for_keepers(director, directive)
    members, outcome = members_of(status, run), "starts anew with its next trainers"
    if step is not None:
        once = "" if steered.controls.state == pb.RUN_STATE_RUNNING else ", once you resume it"
        outcome = f"goes on from step {step:,}{once}"
    elif steered.controls != pb.Controls():
        await director.give(pb.Directive(run=run, era=era_after(steered.era), controls=pb.Controls()), status)
    print(f"Run {quoted(run)} was at step {members.histories[-1].step:,}. It {outcome}.")
    if members.keepers:
        print("What was given up is under abandoned/ in each keeper's folder.")
    require_saved("reset" if step is None else "rollback", taken)


def _directive_for(status: pb.Status, run: str, step: int | None) -> pb.Directive:
    earlier = last_directive(status, run, with_controls=False)
    histories, ended = members_of(status, run).histories, list(earlier.ended_origins)
    if step is None:
        ended += [history.origin for history in histories if history.origin]
    era = era_after(earlier.era, *(history.era for history in histories))
    origins = list(dict.fromkeys(ended))[-limits.ENDED_ORIGINS :]
    return pb.Directive(run=run, era=era, rollback_step=step, ended_origins=origins)


async def _id_at(step: int, director: Director, status: pb.Status, run: str) -> bytes:
    """A number alone is ambiguous: a keeper that was away may hold that step of a history that was given up."""
    keepers = [line for line in members_of(status, run).keepers if line.keeper.restorable]
    if not keepers:
        raise ConfigError(f"No keeper holds run {quoted(run)}, so there is nothing to roll back to.")
    holding = [line for line in keepers if any(held.first <= step <= held.last for held in line.keeper.restorable)]
    if not holding:
        ranges = list_ranges(sorted({(held.first, held.last) for line in keepers for held in line.keeper.restorable}))
        raise ConfigError(f"No keeper holds step {step} of run {quoted(run)}. These are held: {ranges}.")
    holding.sort(key=lambda line: (not line.at_head, bool(invite_of(line.keeper.id))))
    for line, via_leader in itertools.product(holding, [False, True]):
        donor = pb.Donor(trainer=line.keeper.id, peer=line.peer, is_keeper=True)
        request = pb.StateRequest(donor=donor, history_at=step, via_leader=via_leader)
        with suppress(ProtocolError), checking():
            answer = await ask(director.dialer, director.address, status.asked, request)
            return history_from_tree(answer["history"]).id
    raise PeerError(f"No keeper could read step {step} of run {quoted(run)}, so nothing was changed. See its log.")


async def _wait_for_keepers(director: Director, directive: pb.Directive) -> None:
    """After a rollback one keeper is enough, since the others can catch up from it."""
    deadline = time.monotonic() + _RESTORING_SECONDS
    while True:
        keepers = [line.keeper for line in members_of(await director.status(), directive.run).keepers]
        have_followed = [keeper.history.era >= directive.era for keeper in keepers if keeper.lineage]
        if any(have_followed) if directive.HasField("rollback_step") else all(have_followed):
            return
        if time.monotonic() > deadline:
            troubles = "; ".join(keeper.trouble for keeper in keepers if keeper.trouble) or "it is busy or away"
            raise PeerError(f"The swarm has taken it, and the run waits for its keeper to follow: {troubles}.")
        await asyncio.sleep(_POLL_SECONDS)
