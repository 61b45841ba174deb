"""A failure in a trainer's own background work, or in its server's answer, ends that trainer's call with the cause."""

import pytest
import torch

from averager.peer.attachment import LocalAttachment
from averager.peer.trainer_service import TrainerService
from averager.replica.replica import Replica
from averager.transport.streams import Call
from averager.wire import pb
from averager_client import PeerError
from averager_client._link import background
from averager_client._link.connection import ServerConnection
from averager_client._optim.catch_up import donor
from tests.client.optim.learners import Learner, alone, assert_identical, batch, mlp, train
from tests.crashes.conftest import CAUSE
from tests.support import start, wait_until, wait_until_offered

CRASHED = f"failed unexpectedly: .*{CAUSE}"


@pytest.mark.parametrize("task", ["_keep_attached", "_receive_heartbeats", "_send_heartbeats"])
def test_a_failure_while_attaching_is_raised(sabotage, swarm, task):
    server = swarm.server()
    sabotage.once(ServerConnection, task)

    with pytest.raises(PeerError, match=CRASHED):
        swarm.trainer(peer=server.address)


def test_a_failure_of_the_connection_ends_a_waiting_call(sabotage, swarm):
    trainer = swarm.trainer(peer=swarm.server().address)
    call = start(trainer.average, torch.ones(3))
    wait_until_offered(trainer)

    sabotage.once(ServerConnection, "_on_attached")

    with pytest.raises(PeerError, match=CRASHED):
        call.result()


@pytest.mark.parametrize("method", ["Attach", "Contribute", "Publish"])
def test_a_failure_in_the_servers_handler_ends_that_call_alone(sabotage, swarm, method):
    sabotage.once(TrainerService, method)
    server = swarm.server()

    def take_a_step(run):
        learner = Learner(swarm.trainer(run, peer=server.address, min_trainers=1))
        learner.step(batch(0))
        return learner.optimizer.swarm_step

    with pytest.raises(PeerError, match=CRASHED):
        take_a_step("first")
    assert take_a_step("second") == 1


def test_a_failure_while_waiting_for_state_requests_is_raised_by_the_next_step(sabotage, any_swarm):
    sabotage.once(donor.DonorService, "_serve")
    learner = alone(any_swarm)

    with pytest.raises(PeerError, match=CRASHED):
        train([learner], 2)


def test_a_failure_of_the_server_to_pass_on_state_requests_reaches_the_trainer(sabotage, swarm):
    sabotage.once(TrainerService, "NextWish")
    averager = swarm.trainer(peer=swarm.server().address)

    with pytest.raises(PeerError, match=CRASHED):
        Learner(averager).step(batch(0))  # it would wait for a second trainer


def test_a_failure_while_sync_waits_for_the_leader_is_not_taken_for_being_up_to_date(sabotage, swarm, dead_address):
    averager = swarm.trainer(join=dead_address, outbound_only=True)
    link, call = averager._link, start(Learner(averager).optimizer.sync)
    wait_until(lambda: link.trainer.training.serial == 2, "it has asked for the head")

    sabotage.once(LocalAttachment, "status")
    background.soon(lambda: link.tasks.spawn(link._attachment.status()))

    with pytest.raises(PeerError, match=CRASHED):
        call.result()


def test_a_donor_that_cannot_make_a_snapshot_trains_on_and_the_asker_raises_the_cause(sabotage, any_swarm):
    veteran = alone(any_swarm)
    train([veteran], 2)
    newcomer = Learner(any_swarm.trainer(min_trainers=1), mlp(seed=1))
    sabotage.always(Replica, "snapshot", times=3)

    with pytest.raises(PeerError, match=f"from {veteran.name!r} failed: sending the replica {CRASHED}"):
        newcomer.optimizer.sync()

    veteran.step(batch(2))
    newcomer.optimizer.sync()
    assert_identical(veteran, newcomer)


def test_a_donor_that_fails_once_is_asked_again(sabotage, any_swarm):
    veteran = alone(any_swarm)
    train([veteran], 2)
    newcomer = Learner(any_swarm.trainer(min_trainers=1), mlp(seed=1))
    sabotage.once(Replica, "snapshot")

    newcomer.optimizer.sync()

    assert_identical(veteran, newcomer)


def test_a_donor_whose_background_task_fails_leaves_with_the_cause_and_another_serves(sabotage, any_swarm):
    donors = [alone(any_swarm), alone(any_swarm)]
    train(donors, 2)
    newcomer = Learner(any_swarm.trainer(min_trainers=1), mlp(seed=1))
    sabotage.once(donor, "keep_alive")

    newcomer.optimizer.sync()

    broken, healthy = sorted(donors, key=lambda learner: not learner.averager._link.is_closed)
    assert_identical(healthy, newcomer)
    with pytest.raises(PeerError, match=CRASHED):
        broken.step(batch(2))


def test_a_failure_of_a_download_through_the_server_is_raised(sabotage, swarm):
    server = swarm.server()
    train([Learner(swarm.trainer(peer=server.address, min_trainers=1))], 1)
    newcomer = Learner(swarm.trainer(peer=server.address, min_trainers=1), mlp(seed=1))
    sabotage.once(Call, "receive", when=lambda _, kind: kind is pb.StateChunk)

    with pytest.raises(PeerError, match=CRASHED):
        newcomer.optimizer.sync()
