"""Trainers that could end up waiting for each other for ever, or ending each other's runs."""

import math

import pytest
import torch

from averager_client import ConfigError, MismatchError, NonFiniteError, RunEnded
from averager_client._rounds import averager as _averager
from tests.support import average_together, filled, together, wait_until, wait_until_told


@pytest.mark.parametrize("compression", ["fp32", "powersgd:1"])
def test_a_trainer_that_skips_a_round_and_moves_on_to_another_key_does_not_strand_its_partner(swarm, compression):
    healthy, unlucky = swarm.trainers(2, compression=compression)
    losses = filled(1, 3)

    def one_step():
        result = healthy.average([torch.ones(64, 64)])
        healthy.average(losses[0], key="loss")
        return result

    def one_step_with_nan():
        with pytest.raises(NonFiniteError):
            unlucky.average([torch.full((64, 64), math.nan)])
        unlucky.average(losses[1], key="loss")

    result, _ = together(one_step, one_step_with_nan)

    assert result.trainers == ("trainer0",)
    assert [loss[0] for loss in losses] == [2, 2]


def test_nor_does_it_strand_a_partner_that_only_receives(swarm):
    receiver, unlucky = swarm.trainers(2)
    with pytest.raises(NonFiniteError):
        unlucky.average(filled(math.nan))
    loss = unlucky.average_async(filled(1), key="loss")

    with pytest.raises(ConfigError, match="weight 0"):
        receiver.average(filled(1), weight=0)
    assert receiver.average(filled(3), key="loss").round == loss.result().round


def test_newcomers_with_another_model_cannot_take_over_while_the_run_computes(swarm):
    veterans = swarm.trainers(2, patience=0)
    average_together(veterans, filled(1, 3))
    pending = [newcomer.average_async([torch.ones(5)]) for newcomer in swarm.trainers(2, patience=0)]
    wait_until(lambda: "must say which hold" in str(veterans[0].status()))

    assert average_together(veterans, filled(1, 3))[0].trainers == ("trainer0", "trainer1")
    for future in pending:
        with pytest.raises(MismatchError, match=r"\(5,\) here"):
            future.result()


def test_a_crash_leaves_the_others_waiting_for_a_restart(any_swarm):
    survivor, crasher = any_swarm.trainers(2, patience=0)
    with pytest.raises(ZeroDivisionError), crasher:
        _ = 1 / 0

    wait_until_told(survivor, "needs 2 trainers")


def test_ctrl_c_is_a_clean_departure(any_swarm):
    survivor, leaver = any_swarm.trainers(2, patience=0)
    with pytest.raises(KeyboardInterrupt), leaver:
        raise KeyboardInterrupt

    with pytest.raises(RunEnded):
        survivor.average(filled(1))


def test_keys_that_are_used_once_do_not_pile_up(swarm, monkeypatch):
    monkeypatch.setattr(_averager, "_KEYS_KEPT", 2)
    (trainer,) = swarm.trainers(1)
    for step in range(10):
        trainer.average(filled(1), key=f"loss-{step}")

    assert len(trainer._keys) <= 4
