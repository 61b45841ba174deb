"""`averager run reset` and `averager run rollback`."""

import asyncio
import itertools
import time
from contextlib import suppress

from averager import limits
from averager.cli.asking import ask
from averager.cli.runs import members_of, require_run
from averager.cli.spreading import require_saved, spread
from averager.cli.status_command import fetch_status
from averager.config.address import Address
from averager.errors import ConfigError, PeerError, ProtocolError
from averager.identity import invite_of, new_id
from averager.replica.answers import checking
from averager.replica.histories import history_from_tree
from averager.security.access import authority_of
from averager.security.authority import Authority
from averager.tasks import new_event_loop
from averager.text import list_ranges
from averager.transport.dialer import Dialer
from averager.wire import pb
from averager.wire.checks import read_directive
from averager.wire.features import KEEPER, lack_of
from averager.wire.greetings import bare_greeting

_RESTORING_SECONDS = 120.0  # a keeper first finishes its chore, and checks the files that it goes back to
_POLL_SECONDS = 0.1


def go_back(address: Address, run: str, step: int | None, secret: str | None) -> None:
    """Rolls a run back to a step or, without one, resets it. Only a swarm that has no secret needs none."""
    authority = None if secret is None else authority_of(secret, "reset a run or roll it back")
    dialer = Dialer(authority.holder(new_id()) if authority else None)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_go_back(dialer, str(address), run, step, authority))


async def _go_back(dialer: Dialer, address: str, run: str, step: int | None, authority: Authority | None) -> None:
    require_run(status := await fetch_status(dialer, address), run)
    if reason := lack_of({KEEPER}, status.roster.leadership.leader):
        raise PeerError(reason)
    directive, greeting = _directive_for(status, run, step), bare_greeting()
    if step is not None:
        directive.rollback_id = await _id_at(step, dialer, address, status, run)
    signed = authority.sign(directive) if authority else pb.SignedDirective(directive=directive.SerializeToString())
    greeting.directives.append(signed)
    taken = [answer for answer in await spread(dialer, address, status, greeting) if signed in answer.directives]
    if not taken:
        raise PeerError(f"No peer took it. A swarm remembers this for {limits.RUNS} runs: choose another run name.")
    await _wait_for_keepers(dialer, address, directive)
    members = members_of(status, run)
    outcome = "starts anew with its next trainers" if step is None else f"goes on from step {step:,}"
    print(f"Run {run!r} was at step {members.histories[-1].step:,}. It {outcome}.")
    if members.keepers:
        print("What was given up is under abandoned/ in each keeper's folder.")
    require_saved("reset" if step is None else "rollback", taken)


def _directive_for(status: pb.Status, run: str, step: int | None) -> pb.Directive:
    earlier = next((d for d in map(read_directive, status.roster.directives) if d.run == run), pb.Directive())
    histories, ended = members_of(status, run).histories, list(earlier.ended_origins)
    if step is None:
        ended += [history.origin for history in histories if history.origin]
    # By the clock, so that it also outranks a directive that only peers who are away know of. In microseconds, since a
    # keeper that has obeyed one directive of an era would not obey another.
    era = max(int(time.time() * 1e6), limits.after(max([earlier.era, *(history.era for history in histories)])))
    origins = list(dict.fromkeys(ended))[-limits.ENDED_ORIGINS :]
    return pb.Directive(run=run, era=era, rollback_step=step, ended_origins=origins)


async def _id_at(step: int, dialer: Dialer, address: str, status: pb.Status, run: str) -> bytes:
    """A number alone is ambiguous: a keeper that was away may hold that step of a history that was given up."""
    keepers = [line for line in members_of(status, run).keepers if line.keeper.restorable]
    if not keepers:
        raise ConfigError(f"No keeper holds run {run!r}, so there is nothing to roll back to.")
    holding = [line for line in keepers if any(held.first <= step <= held.last for held in line.keeper.restorable)]
    if not holding:
        ranges = list_ranges(sorted({(held.first, held.last) for line in keepers for held in line.keeper.restorable}))
        raise ConfigError(f"No keeper holds step {step} of run {run!r}. These are held: {ranges}.")
    holding.sort(key=lambda line: (not line.at_head, bool(invite_of(line.keeper.id))))
    for line, via_leader in itertools.product(holding, [False, True]):
        donor = pb.Donor(trainer=line.keeper.id, peer=line.peer, is_keeper=True)
        request = pb.StateRequest(donor=donor, history_at=step, via_leader=via_leader)
        with suppress(ProtocolError), checking():
            return history_from_tree((await ask(dialer, address, status.asked, request))["history"]).id
    raise PeerError(f"No keeper could read step {step} of run {run!r}, so nothing was changed. See its log.")


async def _wait_for_keepers(dialer: Dialer, address: str, directive: pb.Directive) -> None:
    """After a rollback one keeper is enough, since the others can catch up from it."""
    deadline = time.monotonic() + _RESTORING_SECONDS
    while True:
        keepers = [line.keeper for line in members_of(await fetch_status(dialer, address), directive.run).keepers]
        have_followed = [keeper.history.era >= directive.era for keeper in keepers if keeper.lineage]
        if any(have_followed) if directive.HasField("rollback_step") else all(have_followed):
            return
        if time.monotonic() > deadline:
            troubles = "; ".join(keeper.trouble for keeper in keepers if keeper.trouble) or "it is busy or away"
            raise PeerError(f"The swarm has taken it, and the run waits for its keeper to follow: {troubles}.")
        await asyncio.sleep(_POLL_SECONDS)
