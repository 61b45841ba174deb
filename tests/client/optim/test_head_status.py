"""An optimizer that asks the leader where it stands gets an answer, or an error."""

import pytest

from averager import limits
from averager_client import DiLoCo, PeerError
from tests.client.optim.learners import BATCH, Learner, batch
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
