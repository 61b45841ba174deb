"""Plans and rosters as differences from the last that a control stream has carried.

Whole ones grow with the swarm, and every peer gets them. A follower rebuilds exactly what the leader would have sent.
"""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from averager import limits
from averager.errors import OverLimit, ProtocolError
from averager.wire import pb
from averager.wire.checks import parse

T = TypeVar("T")

_PLANS_KEPT = 16  # both ends must forget alike, so this is part of the protocol
_LONGEST_CHANGES_BYTES = 4 * 2**20


class RecentPlans:
    """Each end of a stream has one, and gives it every plan that the stream carries."""

    def __init__(self) -> None:
        self._plans: dict[tuple[str, str, int], pb.Plan] = {}

    def before(self, plan: pb.Plan) -> pb.Plan | None:
        return self._plans.get(_series_of(plan))

    def add(self, plan: pb.Plan) -> None:
        self._plans.pop(_series_of(plan), None)
        self._plans[_series_of(plan)] = plan
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]


def in_summing_order(contributions: Iterable[pb.Contribution]) -> list[pb.Contribution]:
    """Names outlast a restart where ids do not, so a resumed run adds up in the same order."""
    return sorted(contributions, key=lambda line: (line.name, line.is_keeper, line.trainer))


def expected_contributions(old: pb.Plan, round_number: int) -> list[pb.Contribution]:
    lines = list(copy.copy(old).contributions)
    for line in lines if round_number > old.round else ():
        line.serial = 0 if line.is_keeper else limits.after(line.serial)
    return lines


def plan_change(old: pb.Plan, new: pb.Plan) -> pb.PlanChange:
    changes, unmatched = pb.ContributionChanges(), {_identity_of(line): line for line in new.contributions}
    last_amended = 0
    for index, expected in enumerate(expected_contributions(old, new.round)):
        line = unmatched.get(identity := _identity_of(expected))
        if line is None or (expected.serial and not line.serial):  # a serial of 0 cannot be sent as an amount
            changes.dropped.append(index)
        elif unmatched.pop(identity) != expected:
            changes.amended.append(index - last_amended)  # distances compress to almost nothing
            changes.amounts.append(_amounts_of(line, expected))
            last_amended = index
    changes.added.extend(unmatched.values())
    change = pb.PlanChange(plan=new, has_new_shares=new.shares != old.shares)
    change.plan.ClearField("contributions")
    if not change.has_new_shares:
        change.plan.ClearField("shares")
    if data := changes.SerializeToString():
        change.contributions = zlib.compress(data)
    return change


def changed_plan(old: pb.Plan | None, change: pb.PlanChange) -> pb.Plan:
    """It has yet to be checked as any other plan."""
    if old is None:
        raise ProtocolError("a change came for a plan that is not known")
    changes, lines = _unpack(change.contributions), dict(enumerate(expected_contributions(old, change.plan.round)))
    amended = list(itertools.accumulate(changes.amended))
    if len(amended) != len(changes.amounts) or not lines.keys() >= {*amended, *changes.dropped}:
        raise ProtocolError("a change does not fit the last plan")
    for index, line in zip(amended, changes.amounts, strict=True):
        line.trainer, line.name, line.peer = _identity_of(lines[index])
        line.serial, lines[index] = line.serial or lines[index].serial, line
    for index in changes.dropped:
        lines.pop(index, None)
    plan = copy.copy(change.plan)
    plan.contributions.extend(in_summing_order([*lines.values(), *changes.added]))
    if not change.has_new_shares:
        plan.shares.extend(old.shares)
    return plan


def roster_change(old: pb.Roster, new: pb.Roster) -> pb.RosterChange:
    news = pb.Roster(
        leadership=new.leadership,
        silence_seconds=new.silence_seconds,
        peers=_news(old.peers, new.peers, lambda peer: peer.id),
        revocations=_news(old.revocations, new.revocations, lambda revocation: revocation.name),
        directives=_news(old.directives, new.directives, lambda signed: signed.directive),
    )
    staying = {peer.id for peer in new.peers}
    return pb.RosterChange(roster=news, gone=[peer.id for peer in old.peers if peer.id not in staying])


def changed_peers(old: Iterable[pb.PeerInfo], change: pb.RosterChange) -> list[pb.PeerInfo]:
    """In no particular order."""
    gone = set(change.gone)
    return list({peer.id: peer for peer in (*old, *change.roster.peers) if peer.id not in gone}.values())


def _series_of(plan: pb.Plan) -> tuple[str, str, int]:
    return plan.run, plan.key, plan.phase


def _identity_of(line: pb.Contribution) -> tuple[str, str, str]:
    return line.trainer, line.name, line.peer


def _amounts_of(line: pb.Contribution, expected: pb.Contribution) -> pb.Contribution:
    amounts = pb.Contribution()
    amounts.CopyFrom(line)
    amounts.trainer = amounts.name = amounts.peer = ""
    amounts.serial = 0 if line.serial == expected.serial else line.serial
    return amounts


def _unpack(data: bytes) -> pb.ContributionChanges:
    stream = zlib.decompressobj()
    try:
        unpacked = stream.decompress(data, _LONGEST_CHANGES_BYTES)
    except zlib.error as error:
        raise ProtocolError(f"a change of a plan cannot be read: {error}") from None
    if data and not stream.eof:
        raise ProtocolError("a change of a plan cannot be read: it is cut short, or too long")
    changes = parse(pb.ContributionChanges, unpacked)
    if any(len(lines) > limits.TRAINERS for _, lines in changes.ListFields()):
        raise OverLimit(f"the limit is {limits.TRAINERS:,} trainers in a change of a plan")
    return changes


def _news(old: Iterable[T], new: Iterable[T], name_of: Callable[[T], Any]) -> list[T]:
    known = {name_of(item): item for item in old}
    return [item for item in new if known.get(name_of(item)) != item]
