"""The real commands, and a server that is killed."""

import re

import safetensors.torch

from tests.client.optim.learners import assert_identical, assert_same, train
from tests.keeper.scenes import decay, leave, pair
from tests.support import SECRET


class Served:
    def __init__(self, launch, folder):
        arguments = "serve", "--listen", "127.0.0.1:0", "--keep", "default", "--state-dir", str(folder)
        self.process = launch(*arguments, AVERAGER_SECRET=SECRET)
        lines = [self.process.stdout.readline() for _ in range(5)]
        self.address, self.keeping = re.fullmatch(r' +Averager\(join="(.*)"\)\n', lines[2])[1], lines[4]


def test_strangers_go_on_in_the_morning(launch, swarm, tmp_path):
    options = {"schedule": decay, "trainer": {"secret": SECRET, "compression": "powersgd:2"}}
    server = Served(launch, tmp_path)
    train(evening := pair(swarm, server, **options), 12)
    shared, rate, weights = evening[0].shared, evening[0].lr, evening[0].model.state_dict()
    leave(*evening)
    server.process.kill()
    server.process.wait()

    server = Served(launch, tmp_path)
    output = tmp_path / "model.safetensors"
    pull = launch("pull", server.address, "--output", str(output), AVERAGER_SECRET=SECRET)
    morning = pair(swarm, server, seed=7, **options)

    assert server.keeping.startswith("Keeping run 'default', at step 12, in ")
    for own in morning:
        assert (own.optimizer.swarm_step, own.lr) == (12, rate)
        assert_same(own.model.state_dict(), weights)
        assert_same(own.shared["inner"]["state"], shared["inner"]["state"])
    assert pull.communicate()[0].startswith("Wrote step 12 of run 'default'")
    assert_same(safetensors.torch.load_file(output), dict(weights))
    train(morning, 1, first=12)
    assert_identical(*morning)
    assert morning[0].lr == rate * 0.9
