"""Giving a swarm a directive, as the `averager run` commands do."""

import time

from averager import limits
from averager.cli.spreading import spread
from averager.cli.status_command import fetch_status
from averager.errors import PeerError
from averager.identity import new_id
from averager.security.access import authority_of
from averager.security.authority import Authority
from averager.transport.dialer import Dialer
from averager.wire import pb
from averager.wire.checks import read_directive
from averager.wire.greetings import bare_greeting


class Director:
    def __init__(self, address: str, authority: Authority | None) -> None:
        self.address, self._authority = address, authority
        self.dialer = Dialer(authority.holder(new_id()) if authority else None)

    @classmethod
    def with_secret(cls, address: str, secret: str | None, action: str) -> "Director":
        """Only a swarm that has no secret needs none."""
        return cls(address, None if secret is None else authority_of(secret, action))

    async def status(self) -> pb.Status:
        return await fetch_status(self.dialer, self.address)

    async def give(self, directive: pb.Directive, status: pb.Status) -> list[pb.Greeting]:
        """Returns the answers of the peers that took it."""
        unsigned, greeting = pb.SignedDirective(directive=directive.SerializeToString()), bare_greeting()
        greeting.directives.append(signed := self._authority.sign(directive) if self._authority else unsigned)
        answers = await spread(self.dialer, self.address, status, greeting)
        if not (taken := [answer for answer in answers if signed in answer.directives]):
            raise PeerError(f"No peer took it. A swarm remembers this for {limits.RUNS} runs: choose another run name.")
        return taken


def last_directive(status: pb.Status, run: str, *, with_controls: bool) -> pb.Directive:
    """An empty one if there is none."""
    directives = map(read_directive, status.roster.directives)
    return next((d for d in directives if (d.run, d.HasField("controls")) == (run, with_controls)), pb.Directive())


def era_after(*eras: int) -> int:
    """By the clock, so that it also outranks a directive that only peers who are away know of.

    In microseconds, since a keeper that has obeyed one directive of an era would not obey another.
    """
    return max(int(time.time() * 1e6), limits.after(max(eras)))
