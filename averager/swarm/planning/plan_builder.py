"""Turning a set of ready offers into a plan: weights, the result's dtype and the shares."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable

from averager.identity import invite_of
from averager.swarm.links.penalties import Penalties
from averager.swarm.links.shares import Candidate, assign_shares, chunk_values, fractions_of, slowest_seconds
from averager.swarm.links.speeds import Speeds
from averager.swarm.membership.roster import PeerEntry, Roster
from averager.swarm.membership.runs import KeeperEntry, Run, TrainerEntry
from averager.swarm.planning.metadata_fallback import adapt_plan
from averager.swarm.planning.steps import combine_steps
from averager.swarm.state import NodeState
from averager.wire import pb
from averager.wire.changes import in_summing_order
from averager.wire.clipping import set_factors
from averager.wire.features import lack_of, needed_by
from averager.wire.formats import dtype_of_mean, megabits, most_precise, tile_of
from averager.wire.greetings import is_loopback, is_reachable
from averager.wire.phases import is_last

_ATTEMPTS_WITH_KEEPERS = 3  # further ones go without them, in case that one of them is the cause


Built = tuple[pb.Plan, frozenset[str]]  # a plan, and the peers that could have had a share


def participants_of(plan: pb.Plan) -> list[str]:
    return list(dict.fromkeys([*(line.peer for line in plan.contributions), *(share.peer for share in plan.shares)]))


def _most_chosen(dtypes: Iterable[pb.WireDtype]) -> pb.WireDtype:
    votes = Counter(dtypes)
    return most_precise(dtype for dtype, count in votes.items() if count == max(votes.values()))


class PlanBuilder:
    def __init__(self, state: NodeState, roster: Roster, penalties: Penalties, speeds: Speeds) -> None:
        self._clock, self._peers, self._ledger = state.clock, state.peers, state.ledger
        self._roster, self._penalties, self._speeds = roster, penalties, speeds

    def weight(self, offer: pb.Offer) -> float:
        return 0.0 if self._ledger.has_counted(offer.trainer, offer.key, offer.serial) else offer.weight

    def build(self, run: Run, entries: list[TrainerEntry], key: str, round_number: int) -> Built | None:
        """None while no peer can reduce. A keeper that would stand in a step's way is left out of it."""
        offers = [entry.offers[key] for entry in entries]
        is_kept = offers[0].HasField("step") and min(offer.failures for offer in offers) < _ATTEMPTS_WITH_KEEPERS
        able = [keeper for keeper in run.keepers if is_kept and self._can_receive(keeper, offers)]
        with_keepers = self._build(run, entries, able, key, round_number) if able else None
        return with_keepers or self._build(run, entries, [], key, round_number)

    def lay_out(self, plan: pb.Plan, values: int, needed: set[str], last_seconds: float = 0.0) -> frozenset[str]:
        """Gives a plan its shares and its size of chunks. Returns the peers that could have had a share, if any."""
        contributors, tile = {contribution.peer for contribution in plan.contributions}, tile_of(plan.result_dtype)
        if speeds := self._reducers_mbps(contributors, needed):
            candidates = [Candidate(peer, mbps, peer in contributors) for peer, mbps in speeds.items()]
            plan.shares.extend(shares := assign_shares(values, len(contributors), candidates, tile))
            seconds = slowest_seconds(megabits(values, plan.result_dtype), fractions_of(shares), contributors, speeds)
            plan.chunk_values = chunk_values(shares, len(plan.contributions), seconds, tile, last_seconds)
        return frozenset(speeds)

    def _build(
        self, run: Run, entries: list[TrainerEntry], keepers: list[KeeperEntry], key: str, round_number: int
    ) -> Built | None:
        offers = [entry.offers[key] for entry in entries]
        result_dtype = dtype_of_mean(_most_chosen(offer.wire_dtype for offer in offers))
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
        contributions += [
            pb.Contribution(trainer=k.id, name=k.name, peer=k.host.info.id, wire_dtype=result_dtype, is_keeper=True)
            for k in keepers
        ]
        holders_first = sorted(offers, key=lambda offer: bool(invite_of(offer.trainer)))
        steps = [offer.step for offer in holders_first if offer.HasField("step") and self.weight(offer)]
        plan = pb.Plan(
            run=run.name,
            key=key,
            round=round_number,
            phase=offers[0].phase,
            contributions=in_summing_order(contributions),
            reduction=offers[0].reduction,
            result_dtype=result_dtype,
            exact_values=offers[0].exact_values,
            basis=offers[0].basis,
            step=combine_steps(steps, entries[0], run) if steps and is_last(offers[0].phase) else None,
        )
        if not (eligible := self.lay_out(plan, offers[0].values, set().union(*map(needed_by, offers)))):
            return None
        peers = (self._roster.followers[peer].info for peer in participants_of(plan))
        return adapt_plan(plan, itertools.chain(peers, (entry.trainer for entry in entries))), eligible

    def _reducers_mbps(self, contributors: set[str], needed: set[str]) -> dict[str, float]:
        """The peers that may get a share, and the speed to assume for each."""
        clock, penalties = self._clock, self._penalties
        if len(contributors) == 1:
            return dict.fromkeys(contributors, math.inf)  # nobody has to dial it
        able = [follower.info for follower in self._roster.followers.values() if self._can_reduce(follower, needed)]
        healthy = [peer for peer in able if penalties.may_reduce(peer.id, contributors)]
        if not healthy and clock.reached(penalties.last_break_at + clock.heartbeat_seconds):
            healthy = able  # a retry is better than waiting for a penalty to end
        # Peers that are embedded in another run's trainers reduce only if nobody else can.
        willing = [peer for peer in healthy if peer.id in contributors or peer.standalone] or healthy
        return self._speeds.assumed_mbps(willing)

    def _can_receive(self, keeper: KeeperEntry, offers: list[pb.Offer]) -> bool:
        host, needed = keeper.host, set().union(*map(needed_by, offers))
        is_unfit = host.report.leaving or lack_of(needed, host.info) or self._penalties.why_suspended(host.info.id)
        return keeper.replica.is_receiving and not is_unfit

    def _can_reduce(self, follower: PeerEntry, needed: set[str]) -> bool:
        if not is_reachable(follower.info) or follower.report.leaving or lack_of(needed, follower.info):
            return False
        # The leader can dial a loopback address on its own machine. Its followers on other machines cannot.
        return is_loopback(self._peers.me.address) or not is_loopback(follower.info.address)
