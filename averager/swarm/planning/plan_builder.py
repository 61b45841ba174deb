"""Turning a set of ready offers into a plan: weights, the result's dtype and the shares."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from averager import limits
from averager.config.address import parse_address
from averager.identity import invite_of
from averager.swarm.links.penalties import Penalties
from averager.swarm.links.shares import Candidate, assign_shares, chunk_values, seconds_for
from averager.swarm.links.speeds import Speeds
from averager.swarm.membership.roster import Roster, Seat
from averager.swarm.membership.runs import Entry
from averager.swarm.planning.heads import combine_steps
from averager.swarm.state.peers import View
from averager.wire import pb
from averager.wire.clipping import set_factors
from averager.wire.vector import megabits, most_precise


@dataclass(frozen=True, slots=True)
class Draft:
    plan: pb.Plan
    eligible: frozenset[str]  # the peers that could have had a share


def most_chosen(dtypes: Iterable[pb.WireDtype]) -> pb.WireDtype:
    votes = Counter(dtypes)
    return most_precise(dtype for dtype, count in votes.items() if count == max(votes.values()))


class Drafter:
    def __init__(self, view: View, roster: Roster, penalties: Penalties, speeds: Speeds) -> None:
        self._view = view
        self._roster = roster
        self._penalties = penalties
        self._speeds = speeds

    def weight(self, offer: pb.Offer) -> float:
        return 0.0 if self._view.ledger.has_counted(offer.trainer, offer.key, offer.serial) else offer.weight

    def draft(self, entries: list[Entry], key: str, round_number: int) -> Draft | None:
        """None while there is no peer that could reduce."""
        contributors = {entry.host.info.id: entry.host for entry in entries}
        if not (candidates := self._candidates(contributors)):
            return None
        offers = [entry.offers[key] for entry in entries]
        shares = assign_shares(offers[0].values, len(contributors), candidates)
        result_dtype = most_chosen(offer.wire_dtype for offer in offers)
        seconds = seconds_for(shares, len(contributors), candidates, megabits(offers[0].values, result_dtype))
        contributions = [
            pb.Contribution(
                trainer=entry.id,
                name=entry.name,
                peer=entry.host.info.id,
                serial=offer.serial,
                weight=self.weight(offer),
                wire_dtype=offer.wire_dtype,
                failures=offer.failures,
                norm=offer.norm,
            )
            for entry, offer in zip(entries, offers, strict=True)
        ]
        if offers[0].reduction == pb.REDUCTION_CLIPPED:
            set_factors(contributions)
        holders_first = sorted(offers, key=lambda offer: bool(invite_of(offer.trainer)))
        steps = [offer.step for offer in holders_first if offer.HasField("step") and self.weight(offer)]
        plan = pb.Plan(
            run=entries[0].trainer.run,
            key=key,
            round=round_number,
            phase=offers[0].phase,
            # Names outlast a restart where ids do not, so a resumed run adds up in the same order.
            contributions=sorted(contributions, key=lambda contribution: contribution.name),
            shares=shares,
            chunk_values=chunk_values(shares, len(contributions), seconds),
            reduction=offers[0].reduction,
            result_dtype=result_dtype,
            exact_values=offers[0].exact_values,
            step=combine_steps(steps, offers[0].reduction) if steps and offers[0].phase != pb.PHASE_P else None,
        )
        return Draft(plan, frozenset(candidate.peer for candidate in candidates))

    def _candidates(self, contributors: dict[str, Seat]) -> list[Candidate]:
        view, penalties = self._view, self._penalties
        if len(contributors) == 1:
            return [Candidate(peer, math.inf, contributes=True) for peer in contributors]  # nobody has to dial it
        able = [follower.info for follower in self._roster.followers.values() if self._can_reduce(follower)]
        healthy = [peer for peer in able if penalties.may_reduce(peer.id, contributors)]
        if not healthy and view.reached(penalties.last_break_at + view.heartbeat_seconds):
            healthy = able  # trying again beats waiting for a penalty to lapse
        # Another run's trainers did not come to carry this one, so their peers are the last resort.
        willing = [peer for peer in healthy if peer.id in contributors or peer.standalone] or healthy
        speeds = self._speeds.assumed_mbps(willing)
        return [Candidate(peer, mbps, peer in contributors) for peer, mbps in speeds.items()]

    def _can_reduce(self, follower: Seat) -> bool:
        if follower.info.reachability != pb.REACHABILITY_REACHABLE or follower.report.leaving:
            return False
        # The leader can dial a loopback address on its own machine. Its followers on other machines cannot.
        return _is_loopback(self._view.me.address) or not _is_loopback(follower.info.address)


@functools.lru_cache(maxsize=2 * limits.PEERS)
def _is_loopback(address: str) -> bool:
    return parse_address(address).is_loopback
