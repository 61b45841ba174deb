"""An optimizer that asks the leader where it stands gets an answer, or an error."""

import pytest

from averager import limits
from averager.peer.attachment import LocalAttachment
from averager_client import DiLoCo, PeerError, RunEnded
from tests.client.optim.learners import BATCH, Learner, alone, assert_identical, batch, train
from tests.support import wait_until

WRAPPERS = {"diloco": {"kind": DiLoCo, "local_steps": 1}, "target": {"target_batch_size": BATCH}}


@pytest.mark.parametrize("placement", ["join", "peer"])
@pytest.mark.parametrize("options", WRAPPERS.values(), ids=WRAPPERS)
def test_a_run_past_the_swarms_limit_is_refused_by_name_until_there_is_room(swarm, monkeypatch, options, placement):
    monkeypatch.setattr(limits, "RUNS", 1)
    server, first = swarm.server(), swarm.trainer()
    learner = Learner(swarm.trainer("another", min_trainers=1, **{placement: server.address}), **options)
    wait_until(lambda: "default" in learner.averager.status()["runs"])
    with pytest.raises(PeerError, match="swarm is full"):
        learner.step(batch(0))
    with pytest.raises(PeerError, match="swarm is full"):
        learner.optimizer.sync()

    first.close()
    learner.step(batch(1))
    assert learner.optimizer.swarm_step == 1


@pytest.mark.parametrize("options", WRAPPERS.values(), ids=WRAPPERS)
def test_a_run_ends_for_an_optimizer_that_has_no_leader_left_to_ask(swarm, options):
    leader, averager = swarm.trainer(patience=0), swarm.trainer(patience=0, outbound_only=True)
    leader.close()

    with pytest.raises(RunEnded):
        Learner(averager, **options).step(batch(0))


def test_being_dropped_by_the_server_while_asking_is_not_taken_for_being_at_the_head(swarm, monkeypatch):
    server = swarm.server()
    train([veteran := alone(swarm)], 1)
    newcomer, publish = Learner(swarm.trainer(peer=server.address)), LocalAttachment.publish

    async def drop_first(attachment, training, *, confirm):
        if confirm:
            monkeypatch.undo()
            attachment.drop()  # as after the trainer's silence
        return await publish(attachment, training, confirm=confirm)

    monkeypatch.setattr(LocalAttachment, "publish", drop_first)
    newcomer.optimizer.sync()

    assert_identical(veteran, newcomer)
