"""PowerSGD's error buffer belongs to the history in which it was left over."""

from averager.replica import journal
from tests.client.optim.learners import alone, assert_same, miss, train


def error_buffer(learner):
    (state,) = learner.optimizer.state_dict()["compressor"]["keys"].values()
    return state["errors"]


def catch_up_after_two_steps(swarm):
    """Returns the error buffer of the trainer that missed them, before and after."""
    steady, absent = (alone(swarm, compression="powersgd:1") for _ in range(2))
    train([steady, absent], 1)
    before = error_buffer(absent)
    assert before["0.weight"].any()
    miss(absent, [steady], 2, first=1)
    absent.optimizer.sync()
    return before, error_buffer(absent)


def test_a_snapshot_clears_it(swarm, received, monkeypatch):
    monkeypatch.setattr(journal, "CAPACITY_BYTES", 0)
    _, after = catch_up_after_two_steps(swarm)
    assert (received, after) == (["snapshot"], {})


def test_replaying_steps_keeps_it(swarm, received):
    assert_same(*catch_up_after_two_steps(swarm))
    assert received == ["step"] * 2
