"""`averager pull`."""

import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from averager.cli.asking import ask
from averager.cli.progress import showing_progress
from averager.cli.runs import members_of, require_run
from averager.cli.status_command import fetch_status
from averager.config.address import Address
from averager.errors import ConfigError, PeerError, ProtocolError
from averager.files import writing_whole
from averager.identity import new_id
from averager.replica.answers import checking
from averager.replica.exporting import Export
from averager.security.access import credentials_for
from averager.tasks import new_event_loop
from averager.text import count_of, list_names, printable, quoted, size
from averager.transport.dialer import Dialer
from averager.wire import pb

_DONORS_TRIED = 4


class _Source(NamedTuple):
    donor: pb.Donor
    history: pb.History
    is_at_head: bool
    is_applied: bool  # its weights are those of that history, and not of an earlier snapshot


def pull_model(address: Address, run: str, output: Path, secret: str | None) -> None:
    dialer = Dialer(credentials_for(secret, new_id()))
    if output.is_dir():
        raise ConfigError(f"--output must name a file, and {output} is a folder.")
    try:
        with writing_whole(output) as draft:  # first, so that a wrong path fails before the download
            with asyncio.Runner(loop_factory=new_event_loop) as runner:
                export, source = runner.run(_download(dialer, str(address), run))
            export.write(draft, run)
    except OSError as error:
        raise ConfigError(f"Cannot write {output}: {error.strerror or error}.") from None
    what = f"{count_of(len(export.tensors), 'tensor')}, {size(output.stat().st_size)}"
    print(printable(f"Wrote step {export.history.step:,} of run {quoted(run)} to {output}: {what}."))
    for caveat in _caveats_of(export, source):
        print(printable(caveat), file=sys.stderr)


def _caveats_of(export: Export, source: _Source) -> Iterator[str]:
    if export.missing:
        names = list_names(export.missing)
        yield f"Frozen tensors never travel, so it lacks {names}. Load it into the base model with strict=False."
    if export.history.step < source.history.step:
        yield (
            f"The run is at step {source.history.step:,}, but only a trainer can apply the later steps, since they "
            "need its code. Start one that calls sync(), and pull again."
        )
    if export.has_drifted:
        yield (
            "These weights differ from those that the trainers had. Their hardware rounds differently, or their "
            "script changes weights between steps, which a keeper cannot follow."
        )
    if any(tensor.isnan().any() for tensor in export.tensors.values()):
        yield "They hold NaN. `averager run rollback` takes a kept run back to an earlier step."


async def _download(dialer: Dialer, address: str, run: str) -> tuple[Export, _Source]:
    require_run(status := await fetch_status(dialer, address), run)
    if not (sources := _sources_of(status, run)[:_DONORS_TRIED]):
        raise PeerError(
            f"Nobody holds a model of run {quoted(run)}. It has taken no step yet, or uses no optimizer of ours."
        )
    failures, taken = {}, None
    for via_leader in False, True:  # the leader may reach a donor that the peer at this address cannot
        for source in sources:
            if taken and source.history.samples < taken[0].history.samples:
                continue  # only one that is as far can replace drifted weights
            request = pb.StateRequest(donor=source.donor, head=source.history, via_leader=via_leader, weights_only=True)
            try:
                taken = await _take(dialer, address, status.asked, request), source
            except ProtocolError as error:
                failures[source.donor.name] = error
                continue
            if not taken[0].has_drifted:
                return taken
        if taken:
            return taken
    raise PeerError("; ".join(f"Pulling from {name!r} failed: {error}" for name, error in failures.items()) + ".")


def _sources_of(status: pb.Status, run: str) -> list[_Source]:
    """The best first: keepers, unless their weights are behind their journals."""
    members, names, sources = members_of(status, run), {peer.id: peer.name for peer in status.roster.peers}, []
    for kept in members.keepers:
        donor = pb.Donor(trainer=kept.keeper.id, name=names.get(kept.peer, ""), peer=kept.peer, is_keeper=True)
        is_applied = kept.keeper.applied_step == kept.keeper.history.step
        sources.append(_Source(donor, kept.keeper.history, kept.at_head, is_applied))
    for line in members.trainers:
        donor = pb.Donor(trainer=line.trainer.id, name=line.trainer.name, peer=line.peer)
        sources.append(_Source(donor, line.trainer.training.history, line.at_head, is_applied=True))
    sources.sort(key=lambda s: (s.is_at_head, s.is_applied, s.donor.is_keeper, s.history.samples), reverse=True)
    return [source for source in sources if source.history.step]


async def _take(dialer: Dialer, address: str, peer: str, request: pb.StateRequest) -> Export:
    with showing_progress(f"Pulling from {request.donor.name!r}") as show:
        document = await ask(dialer, address, peer, request, show)
    with checking():
        return Export.of(document["snapshot"])
