"""Optimizers whose connection to their server breaks at a bad moment."""

import functools

import pytest

from averager.peer import trainer_service
from averager_client import DiLoCo
from tests.client.optim.learners import BATCH, Dial, Learner, assert_identical, plain_sgd
from tests.client.rounds.test_interrupted import SEVENS
from tests.support import start, together, wait_until


@pytest.mark.parametrize(
    "options",
    [{}, {"target_batch_size": BATCH}, {"kind": DiLoCo, "local_steps": 1, "outer_lr": 1, "outer_momentum": 0}],
    ids=["every batch", "target", "diloco"],
)
def test_a_step_whose_mean_reached_nobody_is_taken_again(swarm, relay_to, monkeypatch, options):
    monkeypatch.setattr(trainer_service, "_MEAN_KEPT_SECONDS", 0)  # as after a long absence
    server = swarm.server()
    relays = [relay_to(server.address) for _ in range(2)]
    learners = [Learner(swarm.trainer(peer=relay.address), Dial(100), plain_sgd, **options) for relay in relays]
    for relay in relays:
        relay.down.stall_at(SEVENS)
    steps = start(together, functools.partial(learners[0].push, 6), functools.partial(learners[1].push, 8))
    wait_until(lambda: all(relay.down.is_stalled for relay in relays))

    for relay in relays:
        relay.reset()
    steps.result()

    assert_identical(*learners)
    assert (learners[0].model.value.unique().item(), learners[0].optimizer.samples_seen) == (-7, 2 * BATCH)
