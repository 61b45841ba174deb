from hypothesis import given
from hypothesis import strategies as st

from averager.swarm.state.ledger import CAPACITY, Ledger
from averager.v1 import swarm_pb2 as pb


def plan(number, phase=pb.PHASE_WHOLE, key="", **serials):
    contributions = [pb.Contribution(trainer=trainer, serial=serial) for trainer, serial in serials.items()]
    return pb.Plan(attempt=f"1.{number}.{phase}", key=key, round=number, phase=phase, contributions=contributions)


def ledger_of(*plans):
    ledger = Ledger()
    for committed in plans:
        ledger.record(committed)
    return ledger


def test_a_commit_counts_exactly_its_contributions():
    ledger = ledger_of(plan(3, a=5))

    assert ledger.has_counted("a", "", 5)
    assert not any(ledger.has_counted(*other) for other in [("a", "", 6), ("a", "loss", 5), ("b", "", 5)])
    assert (ledger.last_round("a", ""), ledger.last_round("b", "")) == (3, 0)


def test_a_p_phase_is_committed_but_counts_nothing():
    first_phase = plan(2, pb.PHASE_P, a=2)
    ledger = ledger_of(plan(1, pb.PHASE_Q, a=1), first_phase)

    assert ledger.has_committed(first_phase)
    assert (ledger.has_counted("a", "", 1), ledger.has_counted("a", "", 2)) == (True, False)
    assert (ledger.last_round("a", ""), ledger.last_round("a", "", is_partial=True)) == (1, 2)


def test_a_commit_is_remembered_while_any_of_its_trainers_has_not_moved_on():
    first = plan(1, a=1, away=1)
    assert ledger_of(first, plan(2, a=2)).has_committed(first)
    assert not ledger_of(plan(2, a=1, away=1)).has_committed(first)


@given(st.permutations([plan(1, a=1, b=1), plan(2, a=2), plan(3, a=3, b=1), plan(4, b=2, c=1)]), st.integers(0, 4))
def test_merging_keeps_the_latest_in_any_order(plans, split):
    ledger = ledger_of(*plans[:split])
    ledger.merge(ledger_of(*plans[split:]))
    assert {entry.trainer: (entry.serial, entry.round) for entry in ledger} == {"a": (3, 3), "b": (2, 4), "c": (1, 4)}


def test_a_full_ledger_forgets_the_least_recently_committed():
    visitors = (plan(2, **{f"t{index}": 1}) for index in range(CAPACITY - 2))
    ledger = ledger_of(plan(1, regular=1, gone=1), *visitors, plan(3, regular=2, newcomer=1))

    assert len(list(ledger)) == CAPACITY
    assert (ledger.last_round("regular", ""), ledger.last_round("gone", "")) == (3, 0)
