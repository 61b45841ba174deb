"""What one committed attempt shows of the peers' links."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from averager.swarm.links.shares import Candidate, fractions_of, slowest_seconds, traffic, water_fill
from averager.wire import pb
from averager.wire.formats import megabits
from averager.wire.vector import length_of

_LONG_WAIT = 0.5  # of an attempt's time
_FULL_LINK = 0.8, 1.05  # of its stated speed. Headers and latency take the rest.


@dataclass(frozen=True, slots=True)
class Evidence:
    began_at: float
    ended_at: float
    megabits: float  # of the whole vector
    contributors: frozenset[str]
    fractions: dict[str, float]  # that each participant reduced
    bottlenecks: frozenset[str]  # those that the reducers spent most of the time waiting for
    eligible: frozenset[str]  # those that could have had a share
    receivers: frozenset[str]  # the contributors that have only a keeper
    stated_mbps: Mapping[str, float]  # by the peers' own hints

    @classmethod
    def of(
        cls,
        plan: pb.Plan,
        eligible: frozenset[str],
        flows: Mapping[str, Iterable[pb.Flow]],
        began_at: float,
        ended_at: float,
        stated_mbps: Mapping[str, float],
    ) -> Self:
        """`flows` holds each peer's incoming streams."""
        peers = [contribution.peer for contribution in plan.contributions]
        contributors, fractions = frozenset(peers), dict.fromkeys(peers, 0.0) | fractions_of(plan.shares)
        size = megabits(length_of(plan.shares), plan.result_dtype)
        bottlenecks = _bottlenecks(flows, ended_at - began_at).intersection(fractions)
        receivers = contributors - {c.peer for c in plan.contributions if not c.is_keeper}
        return cls(began_at, ended_at, size, contributors, fractions, bottlenecks, eligible, receivers, stated_mbps)

    @property
    def seconds(self) -> float:
        return self.ended_at - self.began_at

    @property
    def senders(self) -> frozenset[str]:
        """A keeper's server is left out, since its link is no more like the trainers' than any other server's."""
        return self.contributors - self.receivers

    @property
    def rates_mbps(self) -> dict[str, float]:
        """Every link carried its bytes in the attempt's time, so it is at least this fast."""
        loads = {p: traffic(len(self.contributors), p in self.contributors, f) for p, f in self.fractions.items()}
        return {peer: self.megabits * load / self.seconds for peer, load in loads.items()}

    @property
    def underused(self) -> frozenset[str]:
        """The peers whose links seem to have had time to spare."""
        return frozenset(self.fractions) - self.bottlenecks if self.bottlenecks else frozenset()

    @property
    def is_settled(self) -> bool:
        """Whether the slowest links have no share left to lose, so that no other shares would have been quicker."""
        rates, (low, high) = self.rates_mbps, _FULL_LINK
        unshared = (peer for peer in self.senders if not self.fractions[peer] and self.stated_mbps.get(peer))
        if any(low <= rates[peer] / self.stated_mbps[peer] <= high for peer in unshared):
            return True
        return bool(self.underused) and not any(self.fractions[peer] for peer in self.bottlenecks)

    def seconds_at(self, mbps: Mapping[str, float]) -> float:
        """How long the attempt would have taken on links of these speeds."""
        return slowest_seconds(self.megabits, self.fractions, self.contributors, mbps)

    def best_seconds_at(self, mbps: Mapping[str, float]) -> float:
        """The same, had the shares been made for them."""
        candidates = [Candidate(peer, mbps[peer], peer in self.contributors) for peer in self.fractions]
        return slowest_seconds(self.megabits, water_fill(len(self.contributors), candidates), self.contributors, mbps)


def _bottlenecks(flows: Mapping[str, Iterable[pb.Flow]], seconds: float) -> frozenset[str]:
    """The senders that most reducers waited for, and the reducers that had any other long wait."""
    was_slow: dict[str, dict[str, bool]] = {}  # by sender, then reducer
    for reducer, incoming in flows.items():
        for flow in incoming:
            if flow.is_upload and flow.fraction > 0:
                was_slow.setdefault(flow.sender, {})[reducer] = flow.seconds / flow.fraction > _LONG_WAIT * seconds
    senders = {sender for sender, lanes in was_slow.items() if 2 * sum(lanes.values()) > len(lanes)}
    if senders == was_slow.keys():  # all were slow, so either end may be the cause
        return frozenset(senders.union(*was_slow.values()))
    unexplained = (lanes for sender, lanes in was_slow.items() if sender not in senders)
    return frozenset(senders | {reducer for lanes in unexplained for reducer, is_slow in lanes.items() if is_slow})
