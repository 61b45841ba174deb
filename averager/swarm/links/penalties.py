"""What the leader does about links that break or crawl and peers that send garbage, so that a run goes on.

- When a contributor cannot reach a reducer, that reducer gets no share while that contributor takes part.
- A contributor that cannot reach two reducers, or that crawls, sits out.
- A contributor whose values cannot be used sits out even if the run has to wait. Its accuser may be the broken one,
  so that loses its share, and is not believed again until another reducer has borne it out.
- A reducer whose mean cannot be used gets no share.
- Penalties lapse, and double each time that they are earned again.
- Sitting out earns a crawling peer the right to finish a round, so it does not starve.
"""

from collections.abc import Collection
from dataclasses import dataclass

from averager.swarm.state.peers import View

_FIRST_PENALTY_SECONDS = 15.0
_LONGEST_PENALTY_SECONDS = 600.0
_SECONDS_OUT_PER_SECOND_LOST = 4  # a crawling peer costs the others at most a fifth of their time


@dataclass(slots=True)
class _Penalty:
    seconds: float = 0.0
    until: float = 0.0
    reason: str = ""
    credit_seconds: float = 0.0
    is_strict: bool = False

    def renew(self, now: float) -> None:
        forgiven = now > self.until + _LONGEST_PENALTY_SECONDS
        doubled = 0.0 if forgiven else min(2 * self.seconds, _LONGEST_PENALTY_SECONDS)
        self.seconds = max(doubled, _FIRST_PENALTY_SECONDS)
        self.until = now + self.seconds


class Penalties:
    def __init__(self, view: View) -> None:
        self._view = view
        self._broken: dict[tuple[str, str], _Penalty] = {}  # by contributor and reducer
        self._benched: dict[str, _Penalty] = {}
        self._accusers: dict[str, set[str]] = {}  # by the accused
        self.last_break_at = -float("inf")

    def link_broke(self, contributor: str, reducer: str) -> None:
        """A reducer that fails at its own work names itself at both ends."""
        view = self._view
        self.last_break_at = view.now
        self._broken.setdefault((contributor, reducer), _Penalty()).renew(view.now)
        unreached = [to for (of, to), p in self._broken.items() if of == contributor != to and p.until > view.now]
        if len(unreached) >= 2:
            self._bench(contributor, f"it cannot reach {' or '.join(map(view.name_of, unreached[:2]))}")

    def sent_garbage(self, contributor: str, accuser: str, reason: str) -> None:
        is_doubted = any(accusers == {accuser} for accusers in self._accusers.values())
        is_last_resort = not self.may_reduce(accuser, ())
        if accuser != contributor:
            self._accusers.setdefault(contributor, set()).add(accuser)
            self.link_broke(accuser, accuser)
        if accuser == contributor or is_last_resort or not is_doubted:
            self._bench(contributor, reason).is_strict = True

    def is_strictly_benched(self, peer: str) -> bool:
        return self.why_benched(peer) is not None and self._benched[peer].is_strict

    def tolerates_crawl(self, peer: str, seconds_left: float) -> bool:
        """Either lets a crawling peer finish this attempt, or makes it sit out."""
        penalty = self._benched.get(peer)
        if penalty and penalty.credit_seconds >= _SECONDS_OUT_PER_SECOND_LOST * seconds_left:
            penalty.credit_seconds = 0.0
            return True
        penalty = self._bench(peer, f"its link would have held up a round for another {seconds_left:.0f} s")
        penalty.credit_seconds += penalty.seconds
        return False

    def why_benched(self, peer: str) -> str | None:
        penalty = self._benched.get(peer)
        if penalty is None or self._view.reached(penalty.until):
            return None
        return f"{self._view.name_of(peer)} sits out for {penalty.seconds:.0f} s, because {penalty.reason}"

    def may_reduce(self, peer: str, contributors: Collection[str]) -> bool:
        now = self._view.now
        broken = (
            (of in contributors or of == to) and p.until > now for (of, to), p in self._broken.items() if to == peer
        )
        return not any(broken) and self.why_benched(peer) is None

    def forget_gone(self, present: Collection[str]) -> None:
        """A link to a peer that has died says nothing about its other end."""
        for contributor, reducer in list(self._broken):
            if contributor not in present or reducer not in present:
                del self._broken[contributor, reducer]
                if (penalty := self._benched.get(contributor)) and not (penalty.credit_seconds or penalty.is_strict):
                    del self._benched[contributor]
        for peer in [peer for peer in self._benched if peer not in present]:
            del self._benched[peer]
        self._accusers = {peer: accusers for peer, accusers in self._accusers.items() if peer in present}

    def _bench(self, peer: str, reason: str) -> _Penalty:
        penalty = self._benched.setdefault(peer, _Penalty())
        penalty.renew(self._view.now)
        penalty.reason, penalty.is_strict = reason, False
        return penalty
