"""A trainer of several ranks goes on while its step travels."""

import pytest
import torch

from averager_client import DiLoCo
from tests.client.optim.learners import Learner, adamw, assert_same
from tests.ranks.job import results
from tests.ranks.machines import uneven, whole_state
from tests.ranks.test_training import each_wrapping, step_with

KINDS = {
    "swarm": ({"overlap": True}, "int4"),
    "diloco": ({"kind": DiLoCo, "local_steps": 2, "fragments": 2, "overlap": True}, "topk:3%"),
}


def shared_weights(here):
    with here.optimizer.shared_weights():
        return {name: tensor.clone() for name, tensor in whole_state(here).items()}


def leave(here):
    here.averager.close()


@each_wrapping
@pytest.mark.parametrize("kind", KINDS)
def test_all_ranks_have_the_runs_weights_and_can_save_and_close_with_a_step_in_flight(swarm, machine, wrapping, kind):
    options, compression = KINDS[kind]
    plain = Learner(swarm.trainer(compression=compression), uneven(), adamw, **options)
    trainer = {"join": plain.averager.address, "compression": compression, "min_trainers": 2}
    two = machine(wrapping, trainer=trainer, **options)
    for index in range(5):
        step_with(two, index, plain=plain)
    own = two.weights()
    assert two.ask("optimizer.state_dict().get('own', {}).get('samples')") == [16, None]

    before = two.call(shared_weights)
    assert_same(two.weights(), own)
    with plain.optimizer.shared_weights():
        assert_same(before, [dict(plain.model.state_dict())] * 2)

    plain.optimizer.sync()
    results(two.begin(leave)())
    assert two.ask("optimizer.swarm_step") == [5, 5]
    with plain.optimizer.shared_weights():
        torch.testing.assert_close(two.call(shared_weights), [plain.model.state_dict()] * 2, rtol=0, atol=0)
