"""A keeper follows steps that carry one fragment, and that travel while training goes on."""

import pytest

from averager_client import DiLoCo
from tests.client.optim.learners import assert_same, train
from tests.client.optim.streams import assert_agreed, settle
from tests.keeper.scenes import keeping, leave, pair, wait_until_kept, warnings_in


@pytest.mark.parametrize("compression", ["int4", "topk:3%", "powersgd:1"])
def test_strangers_go_on_from_the_step_that_was_in_flight_at_the_end(swarm, tmp_path, caplog, compression):
    options = {
        "kind": DiLoCo,
        "local_steps": 3,
        "fragments": 3,
        "overlap": True,
        "trainer": {"compression": compression},
    }
    server = keeping(swarm, tmp_path)
    train(evening := pair(swarm, server, **options), 1)
    settle(*evening)
    wait_until_kept(server, 1)
    train(evening, 7, first=1)
    leave(*evening)

    morning = pair(swarm, server, seed=7, **options)

    assert morning[0].optimizer.swarm_step == 8
    for part in "weights", "outer":
        assert_same(morning[0].shared[part], evening[0].shared[part])
    train(morning, 2, first=8)
    settle(*morning)
    assert_agreed(*morning)
    assert [warning for warning in warnings_in(caplog) if "drift" in warning or "differ" in warning] == []
