"""What the leader does about broken links, stragglers and bad values, so that a run goes on.

- When a contributor cannot reach a reducer, that reducer gets no share while that contributor takes part.
- A contributor that cannot reach two reducers, or is a straggler, is suspended: its trainers sit out.
- A contributor whose values cannot be used is suspended even if the run has to wait. Its accuser may be the broken
  one, so that loses its share, and is not believed again until another reducer has confirmed the charge.
- A reducer whose mean cannot be used gets no share.
- Penalties expire, and double each time that they are repeated.
- Time spent suspended earns a straggler the right to finish a round, so that it still gets some.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from averager.swarm.state import Clock, KnownPeers

_FIRST_PENALTY_SECONDS = 15.0
_LONGEST_PENALTY_SECONDS = 600.0
_SECONDS_OUT_PER_SECOND_LOST = 4  # a straggler costs the others at most a fifth of their time


@dataclass(slots=True)
class _Penalty:
    seconds: float = 0.0
    until: float = 0.0
    reason: str = ""
    credit_seconds: float = 0.0
    is_strict: bool = False  # it holds even if the run cannot do without the peer

    def renew(self, now: float) -> None:
        forgiven = now > self.until + _LONGEST_PENALTY_SECONDS
        doubled = 0.0 if forgiven else min(2 * self.seconds, _LONGEST_PENALTY_SECONDS)
        self.seconds = max(doubled, _FIRST_PENALTY_SECONDS)
        self.until = now + self.seconds


class Penalties:
    def __init__(self, clock: Clock, peers: KnownPeers) -> None:
        self._clock, self._peers = clock, peers
        self._broken: dict[tuple[str, str], _Penalty] = {}  # by contributor and reducer
        self._suspended: dict[str, _Penalty] = {}
        self._accusers: dict[str, set[str]] = {}  # by the accused
        self.last_break_at = -math.inf

    def link_broke(self, contributor: str, reducer: str) -> None:
        """A reducer that fails at its own work names itself at both ends."""
        self.last_break_at = now = self._clock.now
        self._broken.setdefault((contributor, reducer), _Penalty()).renew(now)
        unreached = [to for (of, to), p in self._broken.items() if of == contributor != to and p.until > now]
        if len(unreached) >= 2:
            self._suspend(contributor, f"it cannot reach {' or '.join(map(self._peers.name_of, unreached[:2]))}")

    def sent_bad_values(self, contributor: str, accuser: str, reason: str) -> None:
        is_unconfirmed = any(accusers == {accuser} for accusers in self._accusers.values())
        is_last_resort = not self.may_reduce(accuser, ())
        if accuser != contributor:
            self._accusers.setdefault(contributor, set()).add(accuser)
            self.link_broke(accuser, accuser)
        if accuser == contributor or is_last_resort or not is_unconfirmed:
            self._suspend(contributor, reason).is_strict = True

    def is_strictly_suspended(self, peer: str) -> bool:
        return self.why_suspended(peer) is not None and self._suspended[peer].is_strict

    def tolerates_straggler(self, peer: str, seconds_left: float) -> bool:
        """Either lets a straggler finish this attempt, or makes it sit out."""
        penalty = self._suspended.get(peer)
        if penalty and penalty.credit_seconds >= _SECONDS_OUT_PER_SECOND_LOST * seconds_left:
            penalty.credit_seconds = 0.0
            return True
        penalty = self._suspend(peer, f"its link would have held up a round for another {seconds_left:.0f} s")
        penalty.credit_seconds += penalty.seconds
        return False

    def why_suspended(self, peer: str) -> str | None:
        penalty = self._suspended.get(peer)
        if penalty is None or self._clock.reached(penalty.until):
            return None
        return f"{self._peers.name_of(peer)} sits out for {penalty.seconds:.0f} s, because {penalty.reason}"

    def may_reduce(self, peer: str, contributors: Collection[str]) -> bool:
        now = self._clock.now
        broken = (
            (of in contributors or of == to) and p.until > now for (of, to), p in self._broken.items() if to == peer
        )
        return not any(broken) and self.why_suspended(peer) is None

    def forget_gone(self, present: Collection[str]) -> None:
        """A link to a peer that has died says nothing about its other end."""
        for contributor, reducer in list(self._broken):
            if contributor not in present or reducer not in present:
                del self._broken[contributor, reducer]
                if (penalty := self._suspended.get(contributor)) and not (penalty.credit_seconds or penalty.is_strict):
                    del self._suspended[contributor]
        for peer in [peer for peer in self._suspended if peer not in present]:
            del self._suspended[peer]
        self._accusers = {peer: accusers for peer, accusers in self._accusers.items() if peer in present}

    def _suspend(self, peer: str, reason: str) -> _Penalty:
        penalty = self._suspended.setdefault(peer, _Penalty())
        penalty.renew(self._clock.now)
        penalty.reason, penalty.is_strict = reason, False
        return penalty
