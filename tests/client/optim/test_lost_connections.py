"""Optimizers whose connection to their server breaks at a bad moment."""

import functools

import pytest

from averager.peer import trainer_service
from averager_client import DiLoCo
from averager_client._link.connection import ServerConnection
from averager_client._optim.stepper import Stepper
from tests.client.optim.learners import (
    BATCH,
    Dial,
    Learner,
    Loop,
    assert_follows,
    assert_identical,
    assert_same,
    batch,
    mlp,
    plain_sgd,
    train,
)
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


def start_while_attaching_again(learner, relay, monkeypatch):
    """The trainer has described itself to its server, and starts its optimizer before it has the answer."""
    answers = []
    with monkeypatch.context() as patch:
        patch.setattr(ServerConnection, "_on_attached", lambda _, attached, session: answers.append(session))
        before = learner.averager._link._attachment._connection.current
        relay.reset()
        wait_until(lambda: any(session is not before for session in answers))
        learner.optimizer._life._start()


def start_without_telling(learner, relay, monkeypatch):
    """As the first release does at that moment."""
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "publish", lambda *_, **__: None)
        learner.optimizer._life._start()


@pytest.mark.parametrize("lose", [start_while_attaching_again, start_without_telling])
def test_a_trainer_whose_first_advertisement_is_lost_still_catches_up(swarm, relay_to, monkeypatch, lose):
    server, reference = swarm.server(), Loop(mlp(seed=0))
    senior, relay = Learner(swarm.trainer(), mlp(seed=0)), relay_to(server.address)
    senior.optimizer.sync()
    junior = Learner(swarm.trainer(peer=relay.address), mlp(seed=1))
    lose(junior, relay, monkeypatch)

    train([senior, junior], 1)

    reference.step(batch(0))  # the junior's gradient was taken at other weights
    assert_follows(reference, senior, junior)
    assert_identical(senior, junior)


def test_so_does_one_whose_server_still_has_the_advertisement_of_an_earlier_optimizer(swarm, relay_to, monkeypatch):
    server, reference = swarm.server(), Loop(mlp(seed=0))
    senior, relay = Learner(swarm.trainer(), mlp(seed=0)), relay_to(server.address)
    senior.optimizer.sync()
    averager = swarm.trainer(peer=relay.address)
    Learner(averager, Dial()).optimizer.sync()
    start_while_attaching_again(junior := Learner(averager, mlp(seed=1)), relay, monkeypatch)

    train([senior, junior], 1)

    reference.step(batch(0))
    assert_follows(reference, senior, junior)


def test_a_step_from_another_history_is_never_applied(swarm):
    senior, junior = (Learner(averager, mlp(seed)) for seed, averager in enumerate(swarm.trainers(2)))
    junior.optimizer._life._start()[1]._advertiser.lineage_with = lambda _: b"which the leader does not compare"
    for learner in junior, senior:
        learner.optimizer.sync()
    before = junior.shared

    train([senior, junior], 1)

    assert_same(junior.shared, before)
