"""`averager invite` and `averager revoke`."""

import asyncio
import datetime
import re
import sys
from collections.abc import Sequence

from averager import limits
from averager.cli.spreading import require_saved, spread
from averager.cli.status_command import fetch_status
from averager.config.address import Address
from averager.errors import ConfigError, PeerError
from averager.identity import fold, invite_of, is_invite, new_id
from averager.monitor.report import StatusReport, read_status
from averager.security.access import authority_of
from averager.security.credentials import NEVER
from averager.security.invites import Directions, write_invite
from averager.tasks import new_event_loop
from averager.text import count_of, is_plain, quoted, suggest
from averager.transport.dialer import Dialer
from averager.wire import pb
from averager.wire.greetings import bare_greeting

_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([a-z]+)")
_UNIT_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400, "weeks": 7 * 86_400}
_UNIT_ALIASES = {"secs": "seconds", "mins": "minutes", "hr": "hours", "hrs": "hours"}
_LONGEST_DAYS = 36_500
_MOST_ADDRESSES = 8


def print_invite(name: str, expires: str | None, secret: str | None, join: Sequence[Address], run: str) -> None:
    """The token alone goes to standard output, so that it can be redirected to a file."""
    name = parse_invite_name(name)
    until = NEVER if expires is None else datetime.datetime.now(datetime.UTC) + parse_duration(expires)
    if len(join) > _MOST_ADDRESSES:
        raise ConfigError(f"An invite holds {_MOST_ADDRESSES} addresses to join, found {len(join)}.")
    directions = Directions(",".join(map(str, join)), run)
    token = write_invite(authority_of(secret, "make invites").invite(name, until), directions)
    for address in join:
        if address.is_loopback:
            print(f"{address} leads only to the machine that dials it. Others need its public name.", file=sys.stderr)
    validity = "does not expire" if expires is None else f"expires on {until:%Y-%m-%d at %H:%M} UTC"
    advice = "Send it privately: they set AVERAGER_SECRET to it."
    print(f"This invite for {quoted(name)} {validity}. {advice}", file=sys.stderr)
    print(token)


def revoke_invite(name: str, address: Address, secret: str | None) -> None:
    authority = authority_of(secret, "revoke invites")
    revocation = authority.revoke(parse_invite_name(name))
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        before, answers = runner.run(_spread(Dialer(authority.holder(new_id())), str(address), revocation))
    print(f"Revoked {quoted(revocation.name)}. {_effect_on(before, revocation.name)}")
    # The volunteer's own servers leave the swarm, so what they keep does not matter.
    require_saved("revocation", [a for a in answers if fold(invite_of(a.peer.id)) != revocation.name])


def _effect_on(report: StatusReport, name: str) -> str:
    peers = [fold(peer.invite) for peer in report.peers if peer.invite]
    trainers = [fold(trainer.invite) for trainer in report.trainers if trainer.invite]
    if name not in peers + trainers:
        return f"Nobody of that name is in the swarm now.{suggest(name, peers + trainers)}"
    return f"That removes {count_of(peers.count(name), 'peer')} and {count_of(trainers.count(name), 'trainer')}."


async def _spread(dialer: Dialer, address: str, revocation: pb.Revocation) -> tuple[StatusReport, list[pb.Greeting]]:
    """Returns the status before it, and the answers of the peers that took it."""
    status, greeting = await fetch_status(dialer, address), bare_greeting()
    greeting.revocations.append(revocation)
    answers = await spread(dialer, address, status, greeting)
    if not (taken := [a for a in answers if any(known.name == revocation.name for known in a.revocations)]):
        raise PeerError(f"No peer took the revocation. A swarm keeps {limits.REVOCATIONS:,}: change its secret.")
    return read_status(status), taken


def parse_invite_name(text: str) -> str:
    if is_invite(text):
        raise ConfigError("NAME must be the volunteer's name, and this is their invite.")
    name, longest = " ".join(text.split()), limits.INVITE_NAME_CHARACTERS
    if not (0 < len(name) <= longest and is_plain(name)) or "/" in fold(name):
        raise ConfigError(f"NAME must have 1 to {longest} printable characters and no '/', found {text[:200]!r}.")
    return name


def parse_duration(text: str) -> datetime.timedelta:
    match = None if text.strip().endswith("M") else _DURATION.fullmatch(text.strip().lower())  # "6M" may mean months
    unit = _UNIT_ALIASES.get(match[2], match[2]) if match else "?"
    seconds = next((float(match[1]) * n for name, n in _UNIT_SECONDS.items() if match and name.startswith(unit)), 0.0)
    if not 1 <= seconds <= _LONGEST_DAYS * _UNIT_SECONDS["days"]:
        raise ConfigError(f"--expires must be a time such as 30m, 12h, 7d or 4w, of up to 100 years; found {text!r}.")
    return datetime.timedelta(seconds=seconds)
