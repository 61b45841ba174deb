"""What must hold whatever happens. Each check runs at the event that could break it.

A swarm needs no majority, so two sides of a partition may disagree. Agreement is demanded of two trainers from their
first common round on, unless a freeze, a cut, a write-off while alive or a server's restart has ever separated them.
Everything else is demanded of everyone.
"""

from collections import defaultdict

from averager.v1 import swarm_pb2 as pb
from tests.simulation.exchange import Part


class Violation(AssertionError):
    pass


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


class Guarantees:
    def __init__(self):
        self.forbids_write_offs = False
        self._separated = set()  # pairs of machines
        self._met_at = {}  # the number of the first round that a pair of trainers shared
        self._contents = {}  # by attempt
        self._receivers = defaultdict(list)  # by attempt
        self._history = defaultdict(dict)  # by trainer: its plans, by round number
        self._counts = defaultdict(list)  # by trainer's id and serial: who received it, and in which plan
        self._denials = defaultdict(list)  # by trainer's id and serial: claims that it was not counted

    def separate(self, machine, others):
        self._separated.update(frozenset((machine, other)) for other in others)

    def on_write_off(self, judge, peer):
        if peer.is_alive and not peer.is_leaving:
            require(not self.forbids_write_offs, f"{judge.id} wrote off {peer.id}, which is alive and connected")
            self.separate(judge.machine, [peer.machine])

    def on_mean(self, trainer, plan, means):
        self._check_whole(trainer, plan, means)
        self._check_identical(trainer, plan, means)
        if plan.phase != pb.PHASE_P:
            self._check_rising(trainer, plan)
            self._check_agreed(trainer, plan)
            for contribution in plan.contributions:
                if contribution.weight:
                    self._check_counted_once(trainer, plan, (contribution.trainer, contribution.serial))
            self._check_same_call(trainer, plan)

    def on_not_counted(self, trainer, serial, *, anywhere):
        """A timeout's word holds anywhere. A settlement's holds for those that were never separated."""
        self._denials[trainer.id, serial].append((trainer, anywhere))
        self._check_denials((trainer.id, serial))

    def _check_whole(self, trainer, plan, means):
        named = {Part(c.trainer, c.serial, plan.phase, c.weight) for c in plan.contributions if c.weight}
        require(named, f"{plan.attempt} is the mean of nothing")
        for share in plan.shares:
            if (found := means.get(share.peer, frozenset())) != named:
                raise Violation(f"{trainer.id} got {sorted(found)} in {plan.attempt}, which names {sorted(named)}")
        enough = len(plan.contributions) >= trainer.habits.min_trainers
        require(enough, f"{plan.attempt} has fewer trainers than {trainer.id} asked for")

    def _check_identical(self, trainer, plan, means):
        basis = trainer.call.basis
        first = self._contents.setdefault(plan.attempt, (plan, means, basis))
        require(first == (plan, means, basis), f"{trainer.id} received other contents under the id {plan.attempt}")

    def _check_rising(self, trainer, plan):
        history = self._history[trainer]
        last = next(reversed(history), 0)
        require(plan.round > last, f"{trainer.id} received round {plan.round} after round {last}")
        history[plan.round] = plan

    def _check_agreed(self, trainer, plan):
        for other in self._receivers[plan.attempt]:
            self._met_at.setdefault(frozenset((trainer, other)), plan.round)
        self._receivers[plan.attempt].append(trainer)
        for other, history in self._history.items():
            # A number may be used again if all who knew of it are dead. An id never is.
            theirs = history.get(plan.round, plan) if other.is_alive and other.peer.is_alive else plan
            if theirs.attempt != plan.attempt and self._must_agree(trainer, other, plan):
                raise Violation(
                    f"round {plan.round} is {plan.attempt} for {trainer.id}, and {theirs.attempt} for {other.id}"
                )

    def _check_counted_once(self, trainer, plan, contribution):
        for other, theirs in self._counts[contribution]:
            if theirs.attempt != plan.attempt and (other is trainer or self._must_agree(trainer, other, theirs)):
                raise Violation(
                    f"{contribution} was counted twice: in {theirs.attempt} for {other.id}, "
                    f"and in {plan.attempt} for {trainer.id}"
                )
        self._counts[contribution].append((trainer, plan))
        self._check_denials(contribution)

    def _check_same_call(self, trainer, plan):
        """Had it been counted while it was away, it would go again with weight 0. It was not away from these."""
        for other, theirs in self._counts.get((trainer.id, trainer.call.serial), ()):
            if theirs.attempt != plan.attempt and self._must_agree(trainer, other, theirs):
                raise Violation(f"{other.id} received {theirs.attempt}, and {trainer.id}, which it names, did not")

    def _check_denials(self, contribution):
        for owner, anywhere in self._denials.get(contribution, ()):
            for receiver, plan in self._counts[contribution]:
                if anywhere or self._must_agree(owner, receiver, plan):
                    raise Violation(
                        f"{contribution} was said not to be counted, yet {receiver.id} received it in {plan.attempt}"
                    )

    def _must_agree(self, one, other, plan):
        have_met = self._met_at.get(frozenset((one, other)), plan.round) < plan.round
        return have_met and frozenset((one.machine, other.machine)) not in self._separated
